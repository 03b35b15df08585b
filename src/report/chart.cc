#include "report/chart.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <format>

#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "base/json.h"

namespace chunktide {
namespace {

// The margins around the plot area, in pixels.
constexpr double kLeft = 110;
constexpr double kRight = 16;
constexpr double kTop = 50;
constexpr double kBottom = 40;

// Returns ticks for at most `max_count` intervals, each 1, 2 or 5 times a power of ten.
std::vector<double> ComputeTicks(const Chart::Axis& axis, int max_count) {
  const double min_step = (axis.max - axis.min) / max_count;
  const double power = std::pow(10, std::floor(std::log10(min_step)));
  double step = 10 * power;
  for (const int factor : {5, 2, 1}) step = factor * power >= min_step ? factor * power : step;
  std::vector<double> ticks;
  for (auto i = static_cast<int64_t>(std::ceil(axis.min / step));
       axis.ticks && static_cast<double>(i) * step <= axis.max; ++i) {
    ticks.push_back(static_cast<double>(i) * step);
  }
  return ticks;
}

Chart::Axis EnsureNonEmpty(Chart::Axis axis) {
  if (axis.max <= axis.min) axis.max = axis.min + 1;
  return axis;
}

}  // namespace

std::string EscapeHtml(std::string_view text) {
  // A round trip through the JSON writer replaces invalid UTF-8.
  const auto json = ParseJsonObject("{\"\":" + ToJson(std::string(text)) + "}");
  const std::string utf8 = json.ok() ? (*json)[""].asString() : absl::CEscape(std::string(text));
  return absl::StrReplaceAll(absl::Utf8SafeCEscape(utf8), {{"&", "&amp;"},
                                                           {"<", "&lt;"},
                                                           {">", "&gt;"},
                                                           {"\\\"", "&quot;"},
                                                           {"\\'", "&#39;"},
                                                           {"\\\\", "\\"}});
}

const char* Chart::GetColor(size_t index) {
  constexpr std::array kColors = {"#0072b2", "#e69f00", "#009e73", "#cc79a7",
                                  "#56b4e9", "#d55e00", "#999999", "#222222"};
  return kColors[index % kColors.size()];
}

Chart::Chart(const std::string& title, Axis x, Axis y, int height)
    : x_(EnsureNonEmpty(std::move(x))), y_(EnsureNonEmpty(std::move(y))), height_(height) {
  DrawText(kLeft, 16, title, R"(font-size="15" font-weight="600")");
  for (const double tick : ComputeTicks(y_, 5)) {
    DrawLine({{x_.min, tick}, {x_.max, tick}}, "#e4e4e4");
    DrawRowLabel(tick, std::format("{:g}", tick));
  }
  const std::string centered = R"(text-anchor="middle")";
  for (const double tick : ComputeTicks(x_, 10)) {
    DrawText(ToPixelX(tick), height - kBottom + 15, std::format("{:g}", tick), centered);
  }
  const std::string label_style = centered + R"( fill="#555")";
  DrawText((kLeft + kWidth) / 2, height - 8, x_.label, label_style);
  // The rotation maps (x, y) to (y, -x).
  DrawText(-(kTop + height - kBottom) / 2, 56, y_.label,
           label_style + " transform=\"rotate(-90)\"");
}

double Chart::ToPixelX(double x) const {
  return kLeft + std::clamp((x - x_.min) / (x_.max - x_.min), 0.0, 1.0) * (kWidth - kLeft - kRight);
}

double Chart::ToPixelY(double y) const {
  return height_ - kBottom -
         std::clamp((y - y_.min) / (y_.max - y_.min), 0.0, 1.0) * (height_ - kTop - kBottom);
}

void Chart::DrawText(double x, double y, std::string_view text, std::string_view attributes) {
  body_ += std::format(R"(<text x="{:.1f}" y="{:.1f}" {}>{}</text>)", x, y, attributes,
                       EscapeHtml(text));
}

void Chart::AddLegend(const std::string& name, const char* color) {
  const double x = kLeft + legend_width_;
  body_ += std::format(R"(<rect x="{:g}" y="28" width="11" height="11" fill="{}"/>)", x, color);
  DrawText(x + 15, 38, name, "");
  legend_width_ += 30 + 7.2 * static_cast<double>(name.size());
}

std::string Chart::FormatPoints(const std::vector<Point>& points) const {
  std::string text;
  for (const auto& [x, y] : points) text += std::format("{:.1f},{:.1f} ", ToPixelX(x), ToPixelY(y));
  return text;
}

void Chart::DrawArea(const std::vector<Point>& outline, const char* color) {
  body_ += std::format(R"(<polygon points="{}" fill="{}"/>)", FormatPoints(outline), color);
}

void Chart::DrawLine(const std::vector<Point>& points, const char* color, bool dashed, bool dots) {
  body_ += std::format(R"(<polyline points="{}" fill="none" stroke="{}" stroke-width="1.5"{}/>)",
                       FormatPoints(points), color, dashed ? R"( stroke-dasharray="6 4")" : "");
  if (!dots) return;
  for (const auto& [x, y] : points) {
    body_ += std::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3" fill="{}"/>)", ToPixelX(x),
                         ToPixelY(y), color);
  }
}

void Chart::DrawBox(Point min, Point max, const char* color, const std::string& tooltip) {
  if (max.x <= x_.min || min.x >= x_.max) return;
  const double left = ToPixelX(min.x);
  const double top = ToPixelY(max.y);
  body_ += std::format(R"(<rect x="{:.2f}" y="{:.2f}" width="{:.2f}" height="{:.2f}" fill="{}">)",
                       left, top, ToPixelX(max.x) - left, ToPixelY(min.y) - top, color);
  body_ += tooltip.empty() ? "</rect>" : "<title>" + EscapeHtml(tooltip) + "</title></rect>";
}

void Chart::DrawRowLabel(double y, const std::string& name) {
  DrawText(kLeft - 6, ToPixelY(y) + 4, name, R"(text-anchor="end")");
}

std::string Chart::ToSvg(int y_offset) const {
  return std::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" y="{0}" width="{1}" height="{2}" viewBox="0 0 {1} {2}" font-family="sans-serif" font-size="12" role="img">{3}</svg>)"
      "\n",
      y_offset, kWidth, height_, body_);
}

}  // namespace chunktide
