// Curves and intervals.

import { decimal, html, svg } from "./dom.js";

function ticks(low, high, most) {
  const rough = (high - low) / most;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * ([1, 2, 2.5, 5].find((each) => each * unit >= rough) ?? 10);
  const first = Math.ceil(low / gap - 1e-9);
  return Array.from({ length: Math.floor(high / gap + 1e-9) - first + 1 }, (_, at) => (first + at) * gap);
}

function extent(values) {
  const low = values.reduce((a, b) => Math.min(a, b));
  const high = values.reduce((a, b) => Math.max(a, b));
  return high - low > 1e-9 * Math.abs(high) ? [low, high] : [low - (Math.abs(low) || 1), high + (Math.abs(high) || 1)];
}

function smoothed(points, weight) {
  let [sum, total] = [0, 0];
  return points.map(({ x, y }) => {
    [sum, total] = [weight * sum + y, weight * total + 1];
    return { x, y: sum / total };
  });
}

/**
 * `line` is [{x, y}]; `marks` is [{x, y, low, high, label, tip, href}].
 * It is drawn once its size is known.
 */
export function curve({ line, marks = [], smoothing = 0, onpick }) {
  const box = html.div("chart");
  const observer = new ResizeObserver(([{ contentRect: { width, height } }]) => {
    if (!box.isConnected) observer.disconnect();
    else if (width) box.replaceChildren(draw(width, height));
  });
  observer.observe(box);

  function draw(width, height) {
    const [left, right, top, bottom] = [50, width - 14, 8, height - 20];
    const [x0, x1] = extent([...line, ...marks].map((each) => each.x));
    const [y0, y1] = extent([...line.map((p) => p.y), ...marks.flatMap((m) => [m.low, m.high])]);
    const X = (x) => left + 8 + ((x - x0) / (x1 - x0)) * (right - left - 16);
    const Y = (y) => bottom - 4 - ((y - y0) / (y1 - y0)) * (bottom - top - 8);
    const path = (points, kind) =>
      svg.path({ class: kind, d: points.map((p, at) => `${at ? "L" : "M"}${X(p.x)},${Y(p.y)}`).join("") });
    const dot = svg.circle({ class: "cursor", r: 3.5, cx: -9 });
    const nearest = (event) => {
      const x = event.clientX - box.getBoundingClientRect().left;
      return line.reduce((a, b) => (Math.abs(X(b.x) - x) < Math.abs(X(a.x) - x) ? b : a));
    };
    const surface = line.length > 0 && svg.rect({
      class: "surface", x: left, y: 0, width: right - left, height,
      onpointermove(event) {
        const point = nearest(event);
        dot.setAttribute("cx", X(point.x));
        dot.setAttribute("cy", Y(point.y));
        surface.tip = `step ${point.x}: ${decimal(point.y)}\nClick for its episodes`;
      },
      onclick: (event) => onpick(nearest(event).x),
    });
    return svg.svg({ width, height },
      ticks(y0, y1, Math.max(3, height / 45)).map((y) => [
        svg.line({ class: "rule", x1: left, x2: right, y1: Y(y), y2: Y(y) }),
        svg.text({ x: left - 6, y: Y(y) + 3.5, "text-anchor": "end" }, decimal(y))]),
      ticks(x0, x1, width / 60).filter(Number.isInteger).map((x) =>
        svg.text({ x: X(x), y: height - 5, "text-anchor": "middle" }, decimal(x))),
      smoothing > 0 && path(line, "line faint"),
      path(smoothed(line, smoothing), "line"),
      line.length < 30 && !smoothing &&
        line.map((p) => svg.circle({ class: "point", cx: X(p.x), cy: Y(p.y), r: 2 })),
      surface, dot,
      marks.map((mark) => {
        const [x, side] = [X(mark.x), X(mark.x) > width - 120 ? -1 : 1];
        return svg.a({ class: "evaluation", href: mark.href, tip: mark.tip },
          svg.path({ d: `M${x - 4},${Y(mark.low)}h8m-4,0V${Y(mark.high)}m-4,0h8` }),
          svg.circle({ cx: x, cy: Y(mark.y), r: 4 }),
          mark.label && svg.text(
            { x: x + 9 * side, y: Y(mark.y) + 4, "text-anchor": side > 0 ? "start" : "end" },
            mark.label));
      }));
  }
  return box;
}

/** A dot with whiskers on a scale from `least` to `most`, and a rule at `origin`. */
export function interval({ mean, low, high, least = 0, most = 1, origin, kind = "" }) {
  const at = (value) => `${2 + (96 * (value - least)) / (most - least)}%`;
  return svg.svg(`interval ${kind}`,
    svg.line({ class: "rule", x1: at(least), x2: at(most), y1: "50%", y2: "50%" }),
    origin != null && svg.line({ class: "origin", x1: at(origin), x2: at(origin), y1: 0, y2: "100%" }),
    mean != null && [
      svg.line({ class: "span", x1: at(low), x2: at(high), y1: "50%", y2: "50%" }),
      svg.circle({ cx: at(mean), cy: "50%", r: 4 })]);
}
