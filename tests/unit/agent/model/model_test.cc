// MODEL_SEEDS=7 repeats one history, and MODEL_SEEDS=51-5000 tries more of them.
#include "model/model.h"

#include <gtest/gtest.h>

#include "base/text.h"

namespace gpuslice::rig {
namespace {

constexpr int kStepsInHistory = 2000;

TEST(Model, NoJobRoomOrRequestIsLostWhateverHappens) {
  const std::optional<std::string> chosen = variable("MODEL_SEEDS");
  const std::vector<std::string> seeds = split(chosen.value_or("1-50"), '-');
  Tally tally;
  for (int seed = std::stoi(seeds.front()); seed <= std::stoi(seeds.back()); ++seed) {
    const Failure failure = failure_of([&] {
      Model model(seed, tally);
      for (int step = 0; step < kStepsInHistory; ++step) model.step();
      model.run_dry();
      model.check_nothing_is_left();
    });
    if (failure) ADD_FAILURE() << "with MODEL_SEEDS=" << seed << ": " << failure->what();
  }

  for (const auto& [what, count] : tally) fmt::print("{:7} {}\n", count, what);
  if (chosen) return;
  // An agent that refused everything would keep every promise.
  EXPECT_GT(tally["(granted at once, isolated)"] + tally["(granted from the queue, isolated)"],
            5000);
  EXPECT_GT(tally["(granted at once, overlap)"] + tally["(granted from the queue, overlap)"], 1000);
  EXPECT_GT(tally["(suspended)"], 300);
  for (const Step& step : all_steps()) EXPECT_GT(tally[step.name], 0) << step.name;
}

}  // namespace
}  // namespace gpuslice::rig
