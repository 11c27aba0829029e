CREATE TABLE jobs (
  ended REAL NOT NULL,
  id INTEGER NOT NULL,
  name TEXT NOT NULL,
  position INTEGER NOT NULL,
  started REAL NOT NULL,
  user TEXT NOT NULL,
  gpu INTEGER NOT NULL,
  uuid TEXT NOT NULL,
  gpu_seconds REAL NOT NULL,
  used_gpu_seconds REAL NOT NULL,
  busy_seconds REAL,
  memory_limit INTEGER NOT NULL,
  memory_peak INTEGER NOT NULL,
  refusals INTEGER NOT NULL,
  exit_status INTEGER,
  state TEXT NOT NULL,
  uid INTEGER,
  program TEXT NOT NULL,
  family TEXT NOT NULL,
  PRIMARY KEY (ended, id, name, position),
  UNIQUE (id, name, position)
) WITHOUT ROWID;
PRAGMA user_version = 1;
INSERT INTO jobs VALUES (1000, 1, 'train', 0, 0, 'ada', 0, 'GPU-0', 250, 125, 40, 4294967296, 2147483648, 1, 1, 'ended', 1001, 'python ...', 'train');
INSERT INTO jobs VALUES (1000, 1, 'train', 1, 0, 'ada', 1, 'GPU-1', 250, 125, 40, 4294967296, 2147483648, 1, 1, 'ended', 1001, 'python ...', 'train');
