#include "quota/pace/meter.h"

#include "quota/pace/cashier.h"

namespace gpuslice::quota::pace {
namespace {

constexpr Nanos kSampleEvery = kMillisecond;
constexpr Nanos kNewKernelTimeout = 25 * kMillisecond;
// An event on an idle stream happens within this time of the call that records it.
constexpr Nanos kPromptStart = 20 * kMicrosecond;
constexpr Nanos kSlowCall = 50 * kMicrosecond;
// A lane whose first sample takes longer to start is waiting for something other than the GPU.
constexpr Nanos kLongestStart = 20 * kMillisecond;
// More than two crystals differ by.
constexpr Nanos kDriftDivisor = 2000;

}  // namespace

Meter::Meter(Instruments& instruments, Prices& prices, Cashier& cashier, std::uint64_t seed)
    : instruments_(instruments), prices_(prices), cashier_(cashier), random_(seed) {
  for (int i = 0; i < kCapacity; ++i) order_[i] = &samples_[i];
}

// Offers the samples in flight to `retires` in order, and keeps the order of those that stay.
template <typename Predicate>
void Meter::retire_if(Predicate retires) {
  int kept = 0;
  for (int i = 0; i < in_flight_; ++i) {
    if (Sample& sample = *order_[i]; retires(sample)) {
      --sample.lane->samples;
      if (sample.is_new) --sample.lane->new_kernels;
    } else {
      std::swap(order_[kept++], order_[i]);
    }
  }
  in_flight_ = kept;
}

Lane& Meter::lane_of(Stream stream, Nanos now) {
  const std::span lanes = std::span(lanes_).first(lane_count_);
  auto found = std::ranges::find(lanes, stream, &Lane::stream);
  if (found != lanes.end()) return *found;
  const Nanos unused_since = lane_count_ == lanes_.size() ? kNever : now - kSecond;
  found = std::ranges::find_if(
      lanes, [&](const Lane& lane) { return lane.samples == 0 && lane.free_at < unused_since; });
  return (found != lanes.end() ? *found : lanes_[lane_count_++]) = {.stream = stream};
}

std::pair<Nanos, Sample*> Meter::add(Lane& lane, const Price& price, Standing standing, Nanos now) {
  const Nanos cost = price.expected();
  const bool found_dry = lane.free_at <= now;
  if (lane.stretch.price == 0) lane.stretch.began = now;
  lane.stretch.ran_dry |= found_dry;
  // The host's time counts too, so a stream that is seldom used is all samples.
  lane.until_sample -= std::max(cost, now - lane.launched_at);
  if (lane.unmeasured != 0 && now - lane.free_at > kLongestStart)
    prices_[lane.unmeasured].suspect();
  lane.launched_at = now;
  lane.total += cost;
  lane.free_at = std::max(lane.free_at, now) + cost;
  const Nanos advance = std::clamp<Nanos>(lane.free_at - std::max(drains_at_, now), 0, cost);
  drains_at_ = std::max(drains_at_, lane.free_at);

  const bool is_due = lane.until_sample <= 0 || price.needs_sample();
  Sample* sample = is_due ? equip(lane.stream.context) : nullptr;
  lane.unmeasured = sample == nullptr ? price.key : 0;
  if (sample == nullptr) {
    lane.stretch.standing = standing;
    lane.stretch.price += cost;
    lane.stretch.advance += advance;
    return {advance, nullptr};
  }
  // At random and from 0, or in a short step only the first launch would ever be a sample.
  lane.until_sample = static_cast<Nanos>(mix(++random_, 0) % (2 * kSampleEvery));
  *sample = {.start = sample->start,
             .end = sample->end,
             .context = sample->context,
             .lane = &lane,
             .kernel = price.key,
             .before = std::exchange(lane.stretch, {}),
             .own = {cost, advance, standing, now, found_dry},
             .lane_total = lane.total,
             .not_before = now,
             .is_new = price.runs == 0};
  ++in_flight_;
  ++lane.samples;
  if (sample->is_new) ++lane.new_kernels;
  return {advance, sample};
}

// Makes the first spare sample one that has events of this context.
Sample* Meter::equip(ContextHandle context) {
  const std::span spares = std::span(order_).subspan(in_flight_);
  if (spares.empty()) return nullptr;
  const auto suitable = std::ranges::find_if(spares, [&](const Sample* spare) {
    return spare->context == context || spare->context == nullptr;
  });
  if (suitable != spares.end()) std::swap(*suitable, spares.front());
  Sample& sample = *spares.front();
  if (sample.context != context) strip(sample);
  sample.context = context;
  if (sample.start == nullptr) sample.start = instruments_.create(context);
  if (sample.end == nullptr) sample.end = instruments_.create(context);
  return sample.start != nullptr && sample.end != nullptr ? &sample : nullptr;
}

void Meter::close(Sample& sample, Outcome outcome) {
  if (outcome == Outcome::kNotRun) {
    sample.lane->free_at -= sample.own.price;
    cashier_.book(sample.own.standing, 0, sample.own.advance);
  }
  if (outcome != Outcome::kMeasured) return retire_if([&](Sample& one) { return &one == &sample; });
  sample.is_committed = true;
  // Never twice running: under CUDA_LAUNCH_BLOCKING the call is slow because the kernel is.
  const bool slow = sample.closed_at - sample.own.began > kSlowCall;
  sample.slow_call = !std::exchange(prices_[sample.kernel].call_was_slow, slow) && slow;
}

void Meter::forget(std::optional<ContextHandle> context) {
  const auto is_ending = [&](ContextHandle other) { return context.value_or(other) == other; };
  // One that is still open belongs to another thread, and shows that the context is staying.
  retire_if([&](const Sample& one) { return is_ending(one.context) && one.is_committed; });
  for (Sample* spare : std::span(order_).subspan(in_flight_)) {
    if (is_ending(spare->context)) strip(*spare);
  }
  for (Anchor& anchor : anchors_) {
    if (!is_ending(anchor.context)) continue;
    if (anchor.event != nullptr) instruments_.destroy(anchor.event);
    anchor = {};
  }
}

void Meter::poll(int crowd) {
  const std::span lanes = std::span(lanes_).first(lane_count_);
  for (Lane& lane : lanes) lane.slowest = lane.overdue = 0;
  drains_at_ = 0;
  slowest_ = {};
  retire_if([&](Sample& sample) {
    if (sample.lane->slowest != 0) return false;
    const Nanos now = instruments_.now();
    const bool is_over = sample.is_committed && !instruments_.is_pending(sample.end);
    is_over ? finish(sample) : watch(sample, crowd, now);
    return is_over;
  });
  const Nanos polled_at = instruments_.now();
  for (Lane& lane : lanes) {
    if (lane.samples != 0) continue;
    drains_at_ = std::max(drains_at_, lane.free_at);
    // No sample follows the last launches before a pause, so the forecast must do for them.
    if (lane.free_at > polled_at) continue;
    const Nanos began = std::min(std::max(lane.stretch.began, lane.finished_at), lane.free_at);
    cashier_.pay_stretch(std::exchange(lane.stretch, {}), began, lane.free_at, polled_at);
  }
}

// Follows a lane's first sample, which had not ended at `now`.
void Meter::watch(Sample& sample, int crowd, Nanos now) {
  Lane& lane = *sample.lane;
  if (sample.first_since == 0) sample.first_since = std::max(sample.own.began, lane.finished_at);
  if (sample.began == 0 && sample.is_committed) {
    if (instruments_.is_pending(sample.start)) {
      sample.not_before = now;
    } else {
      begin(sample, start_time(sample, instruments_.now()));
    }
  }
  const bool is_running = sample.began != 0;
  if (is_running && sample.reported_to < now)
    cashier_.pay(sample, std::exchange(sample.reported_to, now), now, now);

  const Price& price = prices_[sample.kernel];
  const Nanos since = is_running ? sample.began : sample.first_since + 2 * sample.before.price;
  lane.slowest = sample.kernel;
  const Nanos usual = price.runs == 0 ? kNewKernelTimeout : price.least;
  lane.overdue = now - since - (2 + crowd) * usual - crowd * kHardwareSlice;
  // Until the next poll can say more, a sample that is late is taken to be about to end.
  const Nanos ends = (is_running ? sample.began : now) + sample.own.price;
  const Nanos forecast = std::max(ends, now + kSlowCall) + lane.total - sample.lane_total;
  lane.free_at = is_running ? forecast : std::max(lane.free_at, forecast);
  sample.was_overdue = is_running && lane.overdue > 0;
  if (is_running && lane.overdue > overdue()) slowest_ = {lane.overdue, usual};
  if (is_running || has_unpaced_ || now - sample.first_since < kLongestStart)
    drains_at_ = std::max(drains_at_, lane.free_at);
}

// The first event happened at `start`. On an idle stream the kernel began later, when its call had
// been made, and for a kernel of a few microseconds that is much of what the events measure.
void Meter::begin(Sample& sample, Nanos start) {
  const Nanos stretch_began = std::max(sample.before.began, sample.lane->finished_at);
  cashier_.pay_stretch(sample.before, std::min(stretch_began, start), start, instruments_.now());
  const Nanos call = sample.launched_at - sample.started_call;
  const bool was_idle = sample.own.ran_dry && start - sample.own.began < kPromptStart;
  sample.began = start + (was_idle && call < kPromptStart ? call : 0);
  sample.reported_to = std::max(sample.began, sample.slow_call ? sample.closed_at : 0);
}

void Meter::finish(Sample& sample) {
  const std::optional<Nanos> elapsed = instruments_.elapsed(sample.start, sample.end);
  if (!elapsed || *elapsed < 0) return;  // The prices stand.
  const Nanos now = instruments_.now();
  const bool was_seen_running = sample.began != 0;
  if (was_seen_running)
    sample.not_before = std::max(sample.not_before, sample.reported_to - *elapsed);
  const Nanos start = start_time(sample, now - *elapsed);
  const Nanos end = start + *elapsed;
  if (!was_seen_running) begin(sample, start);
  if (sample.slow_call && !was_seen_running) {
    // The kernel ran at some moment of the calls; suppose that it took its usual time.
    sample.reported_to = std::max(start, std::min(sample.closed_at, end - sample.own.price));
  }
  cashier_.pay(sample, std::min(sample.reported_to, end), end, now);
  sample.slow_call &= start < sample.closed_at;
  cashier_.settle(sample, end, now);

  Lane& lane = *sample.lane;
  const Nanos behind = lane.total - sample.lane_total;
  lane.finished_at = end;
  lane.free_at = std::max(end + behind, std::min(lane.free_at, lane.launched_at + behind));
  has_unpaced_ = false;

  Anchor& anchor = anchor_of(sample.context);
  std::swap(anchor.event, sample.end);
  anchor.time = end;
}

// The two clocks are tied only by cause and effect: an event happens after it is recorded and
// before it is seen. The first bound is the tight one, so the anchors are made to drift early, and
// are pushed forward whenever they would break it.
Nanos Meter::start_time(const Sample& sample, Nanos latest) {
  const Anchor& anchor = anchor_of(sample.context);
  Nanos time = sample.not_before;
  if (anchor.event != nullptr) {
    const std::optional<Nanos> offset = instruments_.elapsed(anchor.event, sample.start);
    if (offset) time = std::max(time, anchor.time + *offset - *offset / kDriftDivisor);
  }
  return std::min(time, latest);
}

Meter::Anchor& Meter::anchor_of(ContextHandle context) {
  const auto found = std::ranges::find(anchors_, context, &Anchor::context);
  if (found != anchors_.end()) return *found;
  Anchor& oldest = anchors_[anchors_made_++ % anchors_.size()];
  if (oldest.event != nullptr) instruments_.destroy(oldest.event);
  return oldest = {.context = context};
}

}  // namespace gpuslice::quota::pace
