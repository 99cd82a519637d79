#include "core/protocol/port_keys.h"

#include <bit>

namespace towline::core {
namespace {

// Nothing tells us of a revoke, so past this all are forgotten, and those in use fetched again.
constexpr std::size_t kMostKeyedRegions = 4096;
constexpr std::uint64_t kBytesWorthAKey = std::uint64_t{1} << 20;
constexpr std::uint64_t kBytesAfterRefusal = std::uint64_t{256} << 20;

}  // namespace

struct PortKeys::Question final : WorkToken, ListLink<Question> {
  Question(PortKeys& keys, const RegionToken& region, int port)
      : keys(keys), region(region), port(static_cast<std::uint8_t>(port)) {}

  void OnWorkDone(const Status& status, std::size_t, std::uint64_t fetched) override {
    keys.OnAnswer(*this, status, static_cast<std::uint32_t>(fetched));
  }

  PortKeys& keys;
  const RegionToken region;
  const std::uint8_t port;
};

PortKeys::~PortKeys() {
  while (ListLink<Question>* link = questions_.front()) pool_.Delete(static_cast<Question&>(*link));
}

std::uint32_t PortKeys::NoteUse(const Work& work, std::uint32_t wanted, bool urgent) {
  if (regions_.size() == kMostKeyedRegions && !regions_.contains(work.region)) regions_.clear();
  Region& region = *(latest_ = &regions_[work.region]);
  region.known.keys[0] = work.device.key;
  region.known.ports |= 1;
  region.asked |= 1;
  region.bytes += work.size;
  const bool due =
      region.bytes >= region.quiet_until && (urgent || region.bytes >= kBytesWorthAKey);
  return due ? wanted & ~region.asked : 0;
}

void PortKeys::Fetch(const RegionToken& region, std::uint32_t ports) {
  for (; ports != 0; ports &= ports - 1) {
    auto& question = pool_.New<Question>(*this, region, std::countr_zero(ports));
    questions_.PushBack(question);
    const Work work{
        .kind = Work::Kind::kFetchKey, .region = region, .size = 1, .operand = question.port};
    if (requester_.Post(work, question) == 0) return pool_.Delete(question);
    regions_[region].asked |= 1U << question.port;
  }
}

void PortKeys::OnAnswer(Question& question, const Status& status, std::uint32_t key) {
  if (const auto found = regions_.find(question.region); found != regions_.end()) {
    Region& region = found->second;
    if (status.ok()) {
      region.known.keys[question.port] = key;
      region.known.ports |= 1U << question.port;
    } else {
      region.asked &= ~(1U << question.port);
      region.quiet_until = region.bytes + kBytesAfterRefusal;
    }
  }
  pool_.Delete(question);
}

}  // namespace towline::core
