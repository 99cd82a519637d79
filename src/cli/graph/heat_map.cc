#include <algorithm>
#include <cerrno>
#include <cmath>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "cli/graph/report.h"

namespace towline::cli {
namespace {

// Larger maps have smaller cells, with no figures in them.
constexpr std::size_t kMaxRanksWithFigures = 32;
constexpr std::size_t kMaxRanksWithTips = 128;
constexpr int kGlyph = 7;  // The width of a character, at most.
constexpr int kLegendWidth = 200;
constexpr const char* kFailedFill = "#d7191c";

std::string Xml(std::string_view text) {
  std::string xml;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (!absl::ascii_isprint(byte)) {
      xml += '?';
    } else {
      xml += c == '<' || c == '>' || c == '&' ? absl::StrFormat("&#%d;", byte) : std::string(1, c);
    }
  }
  return xml;
}

// From dark blue for nothing to nearly white for the fastest: as in mpiGraph, bad links are dark.
std::string Shade(double share) {
  const auto mix = [share](int dark, int light) {
    return std::lround(std::lerp(dark, light, share));
  };
  return absl::StrFormat("#%02x%02x%02x", mix(8, 222), mix(48, 235), mix(107, 247));
}

std::string Figure(double mib_per_s) {
  return mib_per_s >= 100 ? absl::StrFormat("%.0f", mib_per_s) : absl::StrFormat("%.3g", mib_per_s);
}

class HeatMap {
 public:
  HeatMap(const Map& map, std::ostream& out) : map_(map), out_(out) {
    std::size_t longest = 0;
    for (std::size_t rank = 0; rank < map.size(); ++rank) {
      longest = std::max(longest, map.name(rank).size());
    }
    left_ = 40 + (kGlyph * static_cast<int>(longest));
    top_ = left_ + 70;
    map.ForEachPair([this](std::size_t, std::size_t, const Reading& reading) {
      fastest_ = std::max(fastest_, reading.mib_per_s);
    });
  }

  void Draw(const std::string& caption) {
    Put(R"(<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-size="11" )"
        R"(font-family="monospace"><rect width="100%%" height="100%%" fill="white"/>)",
        std::max(X(map_.size()) + 20, 540), std::max(Y(map_.size()), top_ + 50) + 20);
    Put(R"(<text x="16" y="24" font-size="14">Bandwidth of %s</text>)", Xml(caption));
    DrawLegend();
    DrawLabels();
    map_.ForEachPair([this](std::size_t from, std::size_t to, const Reading& reading) {
      DrawCell(from, to, reading);
    });
    Put("</svg>");
  }

 private:
  template <typename... Args>
  void Put(const absl::FormatSpec<Args...>& format, const Args&... args) {
    out_ << absl::StreamFormat(format, args...) << '\n';
  }

  bool has_figures() const { return map_.size() <= kMaxRanksWithFigures; }
  int cell_width() const { return has_figures() ? 46 : 12; }
  int cell_height() const { return has_figures() ? 28 : 12; }
  int X(std::size_t column) const { return left_ + (static_cast<int>(column) * cell_width()); }
  int Y(std::size_t row) const { return top_ + (static_cast<int>(row) * cell_height()); }

  void DrawLegend() {
    Put(R"(<linearGradient id="scale"><stop offset="0" stop-color="%s"/>)"
        R"(<stop offset="1" stop-color="%s"/></linearGradient>)",
        Shade(0), Shade(1));
    Put(R"svg(<text x="16" y="50">0</text>)svg"
        R"svg(<rect x="28" y="40" width="%d" height="12" fill="url(#scale)"/>)svg"
        R"svg(<text x="%d" y="50">%s MiB/s</text>)svg",
        kLegendWidth, kLegendWidth + 34, Figure(fastest_));
    Put(R"(<rect x="%d" y="40" width="12" height="12" fill="%s"/><text x="%d" y="50">failed</text>)",
        kLegendWidth + 150, kFailedFill, kLegendWidth + 168);
  }

  void DrawLabels() {
    Put(R"(<text x="%d" y="82" font-weight="bold">Receiver</text>)", left_);
    Put(R"svg(<text transform="translate(20 %d) rotate(-90)" text-anchor="end" )svg"
        R"svg(font-weight="bold">Sender</text>)svg",
        top_);
    for (std::size_t rank = 0; rank < map_.size(); ++rank) {
      const std::string name = Xml(map_.name(rank));
      Put(R"(<text x="%d" y="%d" text-anchor="end">%s</text>)", left_ - 6,
          Y(rank) + (cell_height() / 2) + 4, name);
      Put(R"svg(<text transform="translate(%d %d) rotate(-90)">%s</text>)svg",
          X(rank) + (cell_width() / 2) + 4, top_ - 6, name);
    }
  }

  void DrawCell(std::size_t from, std::size_t to, const Reading& reading) {
    const double share = fastest_ > 0 ? std::max(reading.mib_per_s, 0.0) / fastest_ : 0;
    std::string tip;
    if (!reading.ok() || map_.size() <= kMaxRanksWithTips) {
      tip =
          absl::StrFormat("<title>%s to %s: %s</title>", Xml(map_.name(from)), Xml(map_.name(to)),
                          reading.ok() ? Figure(reading.mib_per_s) + " MiB/s" : Xml(reading.error));
    }
    Put(R"(<rect x="%d" y="%d" width="%d" height="%d" fill="%s">%s</rect>)", X(to), Y(from),
        cell_width() - 1, cell_height() - 1, reading.ok() ? Shade(share) : kFailedFill, tip);
    if (!has_figures()) return;
    Put(R"(<text x="%d" y="%d" text-anchor="middle" pointer-events="none" fill="%s">%s</text>)",
        X(to) + (cell_width() / 2), Y(from) + (cell_height() / 2) + 3,
        share < 0.45 ? "white" : "black", reading.ok() ? Figure(reading.mib_per_s) : "failed");
  }

  const Map& map_;
  std::ostream& out_;
  int left_ = 0;
  int top_ = 0;
  double fastest_ = 0;
};

}  // namespace

Status DrawHeatMap(const Map& map, const Load& load, const std::string& path) {
  std::ofstream file(path);
  if (file) HeatMap(map, file).Draw(Caption(map, load));
  if (file) file.close();
  if (file) return {};
  const int error = errno;
  return {Code::kUnavailable, "cannot write " + path, error};
}

}  // namespace towline::cli
