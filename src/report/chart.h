#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace chunktide {

// Escapes `text` for HTML and SVG. Control characters and invalid UTF-8 become C escape sequences.
std::string EscapeHtml(std::string_view text);

// An SVG chart with two axes and a legend. It needs no style sheet and no JavaScript.
class Chart {
 public:
  struct Axis {
    std::string label;
    double min = 0;
    double max = 1;
    bool ticks = true;
  };
  struct Point {
    double x = 0;
    double y = 0;
  };

  // The palette stays distinguishable with a color vision deficiency.
  static const char* GetColor(size_t index);

  Chart(const std::string& title, Axis x, Axis y, int height);

  void AddLegend(const std::string& name, const char* color);
  void DrawArea(const std::vector<Point>& outline, const char* color);
  void DrawLine(const std::vector<Point>& points, const char* color, bool dashed = false,
                bool dots = false);
  // Clips the box to the range of the x axis. An empty `tooltip` shows none.
  void DrawBox(Point min, Point max, const char* color, const std::string& tooltip);
  void DrawRowLabel(double y, const std::string& name);

  int height() const { return height_; }
  // `y_offset` positions the chart within an enclosing SVG element.
  std::string ToSvg(int y_offset = 0) const;

  static constexpr int kWidth = 1000;

 private:
  double ToPixelX(double x) const;
  double ToPixelY(double y) const;
  std::string FormatPoints(const std::vector<Point>& points) const;
  // Draws `text` at a pixel position. `attributes` are further SVG attributes.
  void DrawText(double x, double y, std::string_view text, std::string_view attributes);

  const Axis x_;
  const Axis y_;
  const int height_;
  double legend_width_ = 0;
  std::string body_;
};

}  // namespace chunktide
