// The spread of bandwidth, curves over message size, and a burn-in's time line.
const WHERE = { node: "Inside a node", leaf: "Across one leaf", spine: "Across the spines", network: "Across the network" };

// Return round numbers from 0 to `top`.
function ticks(top) {
  const power = 10 ** Math.floor(Math.log10(top / 4));
  const step = power * [1, 2, 5, 10].find((factor) => top / (factor * power) <= 6);
  return range(Math.floor(top / step) + 1).map((i) => +(i * step).toPrecision(6));
}

// A plot with a heading and axes. `x` and `y` take a share of the axis, and `ticks` are [share, text].
class Chart extends Plot {
  constructor(parent, width, height, heading, xTicks, yTicks) {
    super(parent, width, heading);
    this.x = (share) => 48 + share * (width - 96);
    this.y = (share) => height - 26 - share * (height - 62);
    this.text(0, 14, heading, "heading");
    this.line("bus", [this.x(0), this.y(0)], [this.x(1), this.y(0)]);
    for (const [share, text] of xTicks) this.text(this.x(share), height - 11, text, "middle");
    for (const [share, text] of yTicks) {
      this.line("grid", [this.x(0), this.y(share)], [this.x(1), this.y(share)]);
      this.text(this.x(0) - 6, this.y(share) + 4, text, "end");
    }
  }

  band(xs, lows, highs) {
    const edge = (ys) => xs.map((x, i) => `${this.x(x)} ${this.y(ys[i])}`);
    this.add("band", `M${[...edge(lows), ...edge(highs).reverse()].join("L")}z`);
  }

  trace(xs, ys) {
    this.line("trace", ...xs.map((x, i) => [this.x(x), this.y(ys[i])]));
  }

  dot(x, y, size, tone, text) {
    this.cell({ x: this.x(x) - size / 2, y: this.y(y) - size / 2, w: size, h: size }, tone, { describe: () => text });
  }
}

function drawSpread(parent, width) {
  parent.append(html("p", { className: "quiet" }, "Measurements at each GB/s, on a log scale so that a single one shows."));
  for (const { crosses, top, median, expected, all, weak } of data.spread) {
    const total = all.reduce((a, b) => a + b);
    const heading = `${WHERE[crosses] ?? "With no path"}: ${total} measurements, median ${figure(median)} GB/s`;
    const chart = new Chart(parent, width, 150, heading, ticks(top).map((t) => [t / top, t]), []);
    const rise = (count) => chart.y(Math.log1p(count) / Math.log1p(Math.max(...all)));
    all.forEach((count, bin) => {
      const [from, to] = [bin / all.length, (bin + 1) / all.length];
      const bar = (low, high) => ({ x: chart.x(from), y: rise(high), w: chart.x(to) - chart.x(from) - 1, h: rise(low) - rise(high) });
      const target = { describe: () => `${figure(from * top)} to ${figure(to * top)} GB/s: ${count}, ${weak[bin]} weak` };
      if (count > weak[bin]) chart.cell(bar(weak[bin], count), "ok", target);
      if (weak[bin]) chart.cell(bar(0, weak[bin]), "weaker", target);
    });
    if (expected) {
      chart.line("mark", [chart.x(expected / top), chart.y(0) + 3], [chart.x(expected / top), chart.y(1) - 6]);
      chart.text(chart.x(expected / top), chart.y(1) - 9, `expected ${figure(expected)}`, "middle");
    }
    chart.finish(150);
  }
}

function sizeText(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes) / 10), 3);
  return `${+(bytes / 1024 ** power).toPrecision(4)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

function drawCurves(parent, width) {
  for (const [crosses, unsorted] of groupBy(data.curves.filter((p) => p.size_bytes > 0), (p) => p.crosses)) {
    const points = unsorted.sort((a, b) => a.size_bytes - b.size_bytes);
    const logs = points.map((p) => Math.log2(p.size_bytes));
    const xs = logs.map((log) => (log - logs[0]) / (logs.at(-1) - logs[0] || 1));
    const top = 1.05 * Math.max(...points.map((p) => p.high)) || 1;
    const xTicks = points.map((p, i) => [xs[i], sizeText(p.size_bytes)]).filter((_, i) => i % Math.ceil(xs.length / 14) === 0);
    const heading = `${WHERE[crosses] ?? crosses}: GB/s of the median pair, with the lowest to the highest shaded`;
    const chart = new Chart(parent, width, 220, heading, xTicks, ticks(top).map((t) => [t / top, t]));
    const shares = (key) => points.map((p) => p[key] / top);
    chart.band(xs, shares("low"), shares("high"));
    chart.trace(xs, shares("median"));
    points.forEach((p, i) => {
      const text = `${sizeText(p.size_bytes)}: ${figure(p.median)} GB/s (${figure(p.low)} to ${figure(p.high)})`;
      chart.dot(xs[i], p.median / top, 6, "switch", text);
    });
    chart.finish(220);
  }
}

function drawTimeline(parent, width) {
  const points = data.timeline.filter((p) => p.median_share !== null);
  if (!points.length) return;
  const [start, span] = [points[0].time, points.at(-1).time - points[0].time || 1];
  const clock = (time) => new Date(1000 * time).toISOString().slice(5, span < 1800 ? 19 : 16).replace("T", " ");
  const top = points.reduce((most, p) => Math.max(most, p.median_share), 1) * 1.05;
  const xTicks = range(5).map((i) => [i / 4, clock(start + (span * i) / 4)]);
  const heading = "Share of expected over time (UTC): the median, shaded down to the lowest; squares are findings";
  const chart = new Chart(parent, width, 220, heading, xTicks, ticks(top).map((t) => [t / top, percent(t)]));
  const xs = points.map((p) => (p.time - start) / span);
  const shares = (key) => points.map((p) => p[key] / top);
  chart.band(xs, shares("low_share"), shares("median_share"));
  chart.trace(xs, shares("median_share"));
  points.forEach((p, i) => {
    const text = `${clock(p.time)}, cycle ${p.cycle}: lowest ${percent(p.low_share)}, findings ${p.findings}`;
    if (p.findings) chart.dot(xs[i], p.low_share / top, 8, "weaker", text);
  });
  chart.finish(220);
}
