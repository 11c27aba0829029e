#include "policy/queue.h"

#include <gtest/gtest.h>

#include <random>

#include "gpu_states.h"
#include "policy/reservations.h"

namespace gpuslice {
namespace {

using Tickets = std::vector<Ticket>;

// A queue in front of a 16 GiB GPU and one that is taken for good, driven as the agent drives it.
class QueueTest : public testing::Test {
 protected:
  QueueTest() { gpu_states_[1].tenants.push_back({.memory = 16 * kGiB, .whole = true}); }

  Ticket submit(uid_t uid, int gibibytes, const char* gpu = "0", Mode mode = Mode::kIsolated) {
    const Ticket ticket = requests_.size();
    requests_.push_back({"",
                         {.memory = gibibytes * kGiB, .gpus = {gpu}, .mode = mode},
                         {.uid = uid, .ticket = ticket}});
    queue_.add(ticket, uid, requests_.back().demand);
    return ticket;
  }

  Tickets pass() {
    Tickets started;
    std::vector<Waiter> waiters;
    do {
      for (GpuState& gpu_state : gpu_states_) gpu_state.reservation.reset();
      reservations_.reserve(gpu_states_);
      queue_.pass(Priority::kNormal, [&](Ticket ticket) {
        ++tries_;
        const Waiter& request = requests_[ticket];
        const Placement placement = place(request.demand, gpu_states_, request.policy);
        if (const auto* plan = std::get_if<Plan>(&placement)) {
          if (plan->mode == Mode::kOverlap)
            gpu_states_[0].mps = {{gpu_states_[0].gpu}, request.policy.uid};
          move_in(*plan, ticket, {.id = ++newest_}, gpu_states_);
          queue_.remove(ticket, true);
          started.push_back(ticket);
          return Queue::Verdict::kTryNext;
        }
        waiters.push_back(request);
        return Queue::Verdict::kBlocked;
      });
    } while (reservations_.assign(std::exchange(waiters, {}), gpu_states_));
    return started;
  }

  void end(std::size_t tenant) {
    gpu_states_[0].tenants.erase(gpu_states_[0].tenants.begin() +
                                 static_cast<std::ptrdiff_t>(tenant));
    reservations_.note_departure(gpu_states_[0].gpu, newest_);
  }

  // Whether it starts while jobs end at random, and `refill` keeps others waiting beside it.
  bool starts_despite(Ticket ticket, const std::function<void()>& refill) {
    for (int step = 0; step < 300; ++step) {
      while (queue_.size() < 10) refill();
      const Tickets started = pass();
      end(below(gpu_states_[0].tenants.size()));
      if (std::find(started.begin(), started.end(), ticket) != started.end()) return true;
    }
    return false;
  }
  int below(std::size_t limit) { return static_cast<int>(random_() % limit); }

  std::vector<GpuState> gpu_states_ = make_rooms({16, 16});
  std::vector<Waiter> requests_;
  Queue queue_;
  Reservations reservations_;
  SliceId newest_ = 0;
  std::size_t tries_ = 0;
  std::mt19937 random_{3};
};

TEST_F(QueueTest, UsersTakeTurnsAndEachUsersJobsKeepTheirOrder) {
  for (const uid_t uid : {1, 1, 1, 2, 2, 3}) submit(uid, 1);
  EXPECT_EQ(pass(), (Tickets{0, 3, 5, 1, 4, 2}));
  EXPECT_EQ(queue_.size(), 0U);
}

TEST_F(QueueTest, TwoHundredTrialsDoNotStarveAnotherUsersOne) {
  submit(1, 1, "1");  // This user's oldest request never starts.
  for (int i = 0; i < 200; ++i) submit(1, 8);
  pass();
  const Ticket theirs = submit(2, 8);
  end(0);
  EXPECT_EQ(pass(), Tickets{3});
  end(0);
  EXPECT_EQ(pass(), Tickets{theirs});
}

TEST_F(QueueTest, AnEndlessStreamOfSmallJobsNeverStarvesALargeOne) {
  submit(0, 1, "1");  // It is ahead of them all, and waits for the other GPU for ever.
  for (int round = 0; round < 100; ++round) {
    const Ticket large = submit(below(4), 9 + below(8));
    ASSERT_TRUE(starts_despite(large, [&] { submit(below(3), 1 + below(4)); })) << round;
  }
}

TEST_F(QueueTest, OneUsersMpsJobsNeverStarveAnothers) {
  const auto refill = [&] { submit(1, 1, "0", Mode::kOverlap); };
  ASSERT_TRUE(starts_despite(submit(1, 1, "0", Mode::kOverlap), refill));
  EXPECT_TRUE(starts_despite(submit(2, 1, "0", Mode::kOverlap), refill));
}

TEST_F(QueueTest, WhatIsSpareBesideAClaimIsGivenOutOnlyOnce) {
  for (const int size : {9, 6, 12, 3, 3, 3}) submit(1, size);
  EXPECT_EQ(pass(), (Tickets{0, 1}));
  end(0);
  EXPECT_EQ(pass(), Tickets{3});
  end(0);
  EXPECT_EQ(pass(), Tickets{2});
}

TEST_F(QueueTest, ThePriceOfAPassDoesNotGrowWithTheQueue) {
  submit(1, 16);
  pass();
  for (int i = 0; i < 5000; ++i) submit(1, 8);
  for (int i = 0; i < 5000; ++i) submit(2, 1 + i);
  tries_ = 0;
  EXPECT_EQ(pass(), Tickets{});
  EXPECT_EQ(tries_, 1 + Queue::kLookAhead);
}

}  // namespace
}  // namespace gpuslice
