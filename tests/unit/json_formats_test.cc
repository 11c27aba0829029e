// Messages and records that a release wrote stay readable.
//
// The samples in formats/ set every field. Those in formats/VERSION are what that release wrote for
// a job (see tests/upgrade/write_samples.py). Slurm's notes are a call or a reply, in a file.
#include <gtest/gtest.h>

#include "protocol/json.h"
#include "samples.h"

namespace gpuslice::protocol {
namespace {

// Every field of the sample must come out again. Fields that have been added since may too.
template <typename Document>
void expect_read_whole(const char* name) {
  ASSERT_FALSE(sample_lines(name).empty()) << name;
  for (const std::string& line : sample_lines(name)) {
    const std::vector<std::string> written = words(encode(decode<Document>(line)), ",{}[]\n");
    auto next = written.begin();
    for (const std::string& field : words(line, ",{}[]")) {
      next = std::find(next, written.end(), field);
      ASSERT_NE(next++, written.end()) << field << " in " << name;
    }
  }
}

TEST(Formats, Version1IsReadWhole) {
  expect_read_whole<Call>("calls-1.jsonl");
  expect_read_whole<Reply>("replies-1.jsonl");
  expect_read_whole<SliceRecord>("slice-record-1.json");
  expect_read_whole<DaemonRecord>("daemon-record-1.json");
  expect_read_whole<HistoryRecord>("history-1.jsonl");
  expect_read_whole<QueueRecord>("queue-1.jsonl");
  expect_read_whole<SliceRecord>("stopping-slice-record-1.json");
  expect_read_whole<SliceRecord>("metered-slice-record-1.json");
  expect_read_whole<VacancyRecord>("vacancies-1.jsonl");
  expect_read_whole<DrainRecord>("drained-1.jsonl");
  expect_read_whole<Call>("container-call-1.jsonl");
  expect_read_whole<SliceRecord>("container-slice-record-1.json");
  expect_read_whole<SliceRecord>("capped-slice-record-1.json");
}

TEST(Formats, SuspendingIsReadWhole) {
  expect_read_whole<Call>("suspend-calls-1.jsonl");
  expect_read_whole<SliceRecord>("suspended-slice-record-2.json");
}

TEST(Formats, TheRecordsOfARealJobAreReadWhole) {
  expect_read_whole<SliceRecord>("0.1.0/slice-record.json");
  expect_read_whole<DaemonRecord>("0.1.0/daemon-record.json");
  expect_read_whole<HistoryRecord>("0.1.0/history.jsonl");
}

TEST(Formats, FieldsFromALaterReleaseAreIgnoredButALaterVersionIsNot) {
  EXPECT_EQ(
      std::get<Stop>(decode<Call>(R"({"version":1,"type":"stop","name":"a","how":[1]})")).name,
      "a");
  EXPECT_THROW(decode<Call>(R"({"version":2,"type":"stop","name":"a"})"), Error);
}

}  // namespace
}  // namespace gpuslice::protocol
