// What has been measured.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace towline::cli {

// One direction of one pair, as one of the two ranks saw it.
struct Reading {
  bool ok() const { return error.empty(); }

  double mib_per_s = 0;
  std::string error{};
  std::size_t lanes = 1;  // That were in use at the end.
  std::uint64_t failovers = 0;
};

// One rank's readings, by the other rank.
struct Row {
  explicit Row(std::size_t ranks) : sent(ranks), received(ranks) {}

  bool ok() const;

  std::vector<Reading> sent;
  std::vector<Reading> received;
};

// As text, one line for each reading. Rows may be joined.
std::string EncodeRow(std::size_t rank, const Row& row);

class Map {
 public:
  // Each is "host:rank".
  explicit Map(std::vector<std::string> names) : names_(std::move(names)), rows_(names_.size()) {}

  // Takes the rows up to the first that is malformed.
  void AddRows(const std::string& encoded);

  std::size_t size() const { return names_.size(); }
  const std::string& name(std::size_t rank) const { return names_[rank]; }

  // If one end's row is missing, these give the other end's reading.
  const Reading& AtSender(std::size_t from, std::size_t to) const;
  const Reading& AtReceiver(std::size_t from, std::size_t to) const;
  // The sender's, unless only the receiver's is a failure.
  const Reading& Overall(std::size_t from, std::size_t to) const;

  // Calls `visit(from, to, overall)` for every two ranks.
  void ForEachPair(const auto& visit) const {
    for (std::size_t from = 0; from < size(); ++from) {
      for (std::size_t to = 0; to < size(); ++to) {
        if (from != to) visit(from, to, Overall(from, to));
      }
    }
  }

 private:
  std::vector<std::string> names_;
  std::vector<std::optional<Row>> rows_;
  Reading unreported_{.error = "neither rank has reported"};
};

}  // namespace towline::cli
