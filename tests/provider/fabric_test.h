// Two endpoints of the provider, through libfabric, in one domain and thread.
#pragma once

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "support/testbed.h"

namespace towline::test {

using Info = std::unique_ptr<fi_info, decltype(&fi_freeinfo)>;

inline constexpr std::uint64_t kMessageCaps = FI_MSG | FI_TAGGED | FI_DIRECTED_RECV | FI_SOURCE;
inline constexpr std::uint64_t kAllCaps =
    kMessageCaps | FI_RMA | FI_ATOMIC | FI_MULTI_RECV | FI_RMA_EVENT;

inline Info Hints(std::uint64_t caps = kMessageCaps) {
  Info hints(fi_allocinfo(), fi_freeinfo);
  hints->caps = caps;
  hints->fabric_attr->prov_name = strdup("towline");
  return hints;
}

// Null if the provider declines.
inline Info Offer(const Info& hints, std::uint32_t version = FI_VERSION(1, 17),
                  const char* node = nullptr, const char* service = nullptr,
                  std::uint64_t flags = 0) {
  fi_info* info = nullptr;
  fi_getinfo(version, node, service, flags, hints.get(), &info);
  return {info, fi_freeinfo};
}

inline void RequireZero(std::int64_t result) {
  if (result < 0) throw std::runtime_error(fi_strerror(static_cast<int>(-result)));
}

struct FidCloser {
  void operator()(auto* object) const { EXPECT_EQ(fi_close(&object->fid), 0); }
};
template <typename T>
using Owned = std::unique_ptr<T, FidCloser>;

template <typename T>
Owned<T> Open(auto open, auto... arguments) {
  T* object = nullptr;
  RequireZero(open(arguments..., &object, nullptr));
  return Owned<T>(object);
}

// A setting for the endpoints that are opened while it lasts.
class FabricSetting {
 public:
  FabricSetting(const char* variable, const char* value) : variable_(variable) {
    setenv(variable, value, 1);  // NOLINT(*-mt-unsafe)
  }
  FabricSetting(const FabricSetting&) = delete;
  FabricSetting& operator=(const FabricSetting&) = delete;
  ~FabricSetting() { unsetenv(variable_); }  // NOLINT(*-mt-unsafe)

 private:
  const char* variable_;
};

// Keeps the provider's workers on loopback, and on the transport under test.
class OnLoopback : public testing::TestWithParam<std::string_view> {
 protected:
  OnLoopback() {
    setenv("TOWLINE_DEVICES", "lo", 1);                                // NOLINT(*-mt-unsafe)
    setenv("TOWLINE_TRANSPORTS", std::string(GetParam()).c_str(), 1);  // NOLINT(*-mt-unsafe)
  }
};

class FabricTest : public OnLoopback {
 protected:
  struct Side {
    std::array<char, FI_NAME_MAX> name{};
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    Owned<fid_cq> queue;
    Owned<fid_ep> endpoint;
  };

  explicit FabricTest(const Info& hints = Hints()) : info(Offer(hints)) {}

  Side MakeSide(std::uint64_t bind_flags = 0, fi_cq_format format = FI_CQ_FORMAT_TAGGED) {
    return MakeSideIn(domain.get(), addresses.get(), bind_flags, format);
  }
  // Its `address` is always in `addresses`.
  Side MakeSideIn(fid_domain* home, fid_av* peers, std::uint64_t bind_flags = 0,
                  fi_cq_format format = FI_CQ_FORMAT_TAGGED) {
    Side side = Bound(*info, home, peers, bind_flags, format);
    Enable(side);
    return side;
  }
  static Side Bound(fi_info& offer, fid_domain* home, fid_av* peers, std::uint64_t bind_flags = 0,
                    fi_cq_format format = FI_CQ_FORMAT_TAGGED) {
    fi_cq_attr attributes{.format = format, .wait_obj = FI_WAIT_UNSPEC};
    Side side;
    side.queue = Open<fid_cq>(fi_cq_open, home, &attributes);
    side.endpoint = Open<fid_ep>(fi_endpoint, home, &offer);
    fid_ep* endpoint = side.endpoint.get();
    RequireZero(fi_ep_bind(endpoint, &peers->fid, 0));
    RequireZero(fi_ep_bind(endpoint, &side.queue->fid, FI_TRANSMIT | FI_RECV | bind_flags));
    return side;
  }
  void Enable(Side& side) const {
    RequireZero(fi_enable(side.endpoint.get()));
    std::size_t size = side.name.size();
    RequireZero(fi_getname(&side.endpoint->fid, side.name.data(), &size));
    EXPECT_EQ(fi_av_insert(addresses.get(), side.name.data(), 1, &side.address, 0, nullptr), 1);
  }

  Owned<fid_mr> Register(MutableBytes memory, std::uint64_t key,
                         std::uint64_t access = FI_REMOTE_READ | FI_REMOTE_WRITE) const {
    return Open<fid_mr>(fi_mr_reg, domain.get(), memory.data(), memory.size(), access, 0U, key, 0U);
  }

  void Progress() const {
    fi_cq_read(alice.queue.get(), nullptr, 0);
    fi_cq_read(bob.queue.get(), nullptr, 0);
  }
  // Repeats a call for as long as it says to.
  std::int64_t Insist(const auto& call) const {
    const auto end = std::chrono::steady_clock::now() + 2min;
    std::int64_t result = 0;
    while ((result = call()) == -FI_EAGAIN && std::chrono::steady_clock::now() < end) Progress();
    return result;
  }

  // The next completion, good or bad.
  fi_cq_err_entry Next(const Side& side) {
    fi_cq_err_entry entry{};
    const auto read = Insist([&] { return fi_cq_readfrom(side.queue.get(), &entry, 1, &source); });
    RequireZero(read == -FI_EAVAIL ? fi_cq_readerr(side.queue.get(), &entry, 0) : read);
    return entry;
  }
  // The same, with `other` making progress too.
  fi_cq_err_entry NextBeside(const Side& side, const Side& other) {
    Insist([&] {
      fi_cq_read(other.queue.get(), nullptr, 0);
      return fi_cq_read(side.queue.get(), nullptr, 0);
    });
    return Next(side);
  }
  static bool Quiet(const Side& side) {
    fi_cq_tagged_entry entry{};
    return fi_cq_read(side.queue.get(), &entry, 1) == -FI_EAGAIN;
  }

  static std::int64_t Call(auto call, const Side& side, fi_addr_t peer, MutableBytes bytes,
                           std::uint64_t tag, std::uint64_t flags, void* context = nullptr) {
    const iovec piece{bytes.data(), bytes.size()};
    const fi_msg_tagged message{&piece, nullptr, 1, peer, tag, 0, context, 0};
    return call(side.endpoint.get(), &message, flags);
  }

  Info info;
  Owned<fid_fabric> fabric = Open<fid_fabric>(fi_fabric, info ? info->fabric_attr : nullptr);
  Owned<fid_domain> domain = Open<fid_domain>(fi_domain, fabric.get(), info.get());
  fi_av_attr table{.type = FI_AV_TABLE};
  Owned<fid_av> addresses = Open<fid_av>(fi_av_open, domain.get(), &table);
  Side alice = MakeSide();
  Side bob = MakeSide();
  fid_ep* a = alice.endpoint.get();
  fid_ep* b = bob.endpoint.get();
  fi_addr_t source = FI_ADDR_NOTAVAIL;  // Of the last completion.
  std::array<fi_context, 4> contexts{};
};

}  // namespace towline::test
