// Not for users: what makes the public handles opaque and move-only.
#pragma once

#include <memory>

namespace towline::core {

class EndpointCore;
class IncomingConnection;
class ListenerCore;
class Operation;
class RegionCore;
class UnexpectedMessage;
class WorkerCore;
struct Context;
struct Handles;

struct Release {
  void operator()(Context* context) const;
  void operator()(EndpointCore* endpoint) const;
  void operator()(IncomingConnection* incoming) const;
  void operator()(ListenerCore* listener) const;
  void operator()(Operation* operation) const;
  void operator()(RegionCore* region) const;
  void operator()(UnexpectedMessage* message) const;
  void operator()(WorkerCore* worker) const;
};

template <typename T>
using Handle = std::unique_ptr<T, Release>;

}  // namespace towline::core
