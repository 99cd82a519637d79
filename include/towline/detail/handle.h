// Not for users: what makes the public handles opaque and move-only.
#pragma once

#include <memory>

namespace towline::core {

class Arrival;
class Caller;
class EndpointCore;
class ListenerCore;
class Operation;
class RegionCore;
class WorkerCore;
struct Handles;

struct Release {
  void operator()(Arrival* arrival) const;
  void operator()(Caller* caller) const;
  void operator()(EndpointCore* endpoint) const;
  void operator()(ListenerCore* listener) const;
  void operator()(Operation* operation) const;
  void operator()(RegionCore* region) const;
  void operator()(WorkerCore* worker) const;
};

template <typename T>
using Handle = std::unique_ptr<T, Release>;

}  // namespace towline::core
