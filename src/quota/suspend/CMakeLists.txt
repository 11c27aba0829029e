target_sources(quota_core PRIVATE doors.S gate.cc mover.cc strays.cc)
