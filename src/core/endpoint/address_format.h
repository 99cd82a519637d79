// What is inside a towline::Address. docs/wire-format.md describes the bytes.
#pragma once

#include <cstdint>
#include <vector>

#include "core/endpoint/hello.h"
#include "core/lane/transport.h"
#include "towline/status.h"

namespace towline::core {

struct WorkerAddress {
  // Never shorter than Address::kCompactBytes, and with one contact never longer.
  std::vector<std::byte> Encode() const;
  static Result<WorkerAddress> Decode(Bytes bytes);

  Ticket ticket;
  HostId host{};
  std::vector<Contact> contacts;  // Those of one transport are best first.
};

}  // namespace towline::core
