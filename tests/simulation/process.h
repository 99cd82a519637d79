// An application that does anything that the API allows, and tells the ledger.
#pragma once

#include <list>
#include <map>

#include "simulation/ledger.h"

namespace towline::simulation {

class Process {
 public:
  // What processes tell each other by other means.
  struct Board {
    struct Notice {
      Node node = 0;
      Address address;
      std::vector<Area*> areas{};
    };

    std::map<WorkerId, Notice> workers;
    std::map<Node, WorkerId> latest;
  };

  Process(World& world, Ledger& ledger, Board& board, Node node);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() = default;

  // Returns false if the worker cannot be made.
  bool Start();
  // Afterwards only its memory is left, for the audit.
  void Exit();
  bool running() const { return static_cast<bool>(worker_); }
  bool shut_down() const { return shut_down_; }

  void Act();
  // Returns whether anything happened.
  bool Progress();

  // The steps of the end, after which it does not act by itself. Each is repeated until it holds
  // for all processes.
  bool Drain();
  bool CloseAll();
  void Greet(Node peer);
  void ExpectNothingLeft();

 private:
  struct Peer {
    Link* link;
    Endpoint endpoint;
    bool closed = false;
  };
  struct Pending {
    Operation* operation;
    Request request;
    bool has_callback = false;
  };
  struct Held {
    Operation* receive;
    Message message;
  };
  struct Claiming {
    Operation* receive;
    Message message{};
    Request request{};
  };
  struct Exposed {
    Area* area;
    Region region;
  };

  Random& random() { return world_.random(); }
  template <typename T>
  auto Pick(std::list<T>& list) {
    const std::size_t index = list.empty() ? 0 : random().Between(0, list.size() - 1);
    return std::next(list.begin(), static_cast<std::ptrdiff_t>(index));
  }
  // Wraps each callback.
  void CalledBack(const std::function<void()>& body);
  void Track(Operation& operation, Request request);
  void Complete(Operation& operation, const Completion& completion);
  void Reap();

  // Endpoints.
  Peer* AnyPeer();
  Peer& Keep(Endpoint endpoint, Node peer);
  Peer* ConnectTo(Node peer);
  void Connect() { ConnectTo(random().Between(0, world_.nodes() - 1)); }
  void Answer();
  void Flush();
  void Close(Peer& peer, std::optional<Duration> timeout);
  void CloseOne();
  void Abort();
  void ShutDown();
  // Requests.
  void Interrupt();

  // Messages, in messages.cc.
  std::size_t DrawSize();
  TagMatch DrawFilter();
  template <typename Span>
  std::vector<Span> Cut(Buffer& buffer);
  void Send();
  void SendMany();
  void Receive();
  bool Claim(Peer* from, TagMatch match);
  void ClaimOne();
  void ReapClaims();
  void OnActiveMessage(Message message);
  void Hold(Message message, Link* from, TagMatch match);
  void Place();

  // One-sided operations, in accesses.cc.
  void Expose();
  void Revoke();
  std::optional<Operation> DrawAccess(Peer* peer, Operation::Kind kind, std::size_t size);
  void Put();
  void Get();
  void Atomic();

  World& world_;
  Ledger& ledger_;
  Board& board_;
  const Node node_;
  const Dice actions_;
  std::list<Buffer> memories_;
  std::list<Exposed> regions_;

  Worker worker_;
  Listener listener_;
  std::list<ConnectionRequest> callers_;
  std::list<Peer> peers_;
  std::list<Pending> pending_;
  std::list<Claiming> claims_;
  std::list<Held> held_;
  bool in_progress_ = false;
  bool in_callback_ = false;
  bool ending_ = false;
  bool shut_down_ = false;
};

}  // namespace towline::simulation
