// The fabric in tiers: spines on top, and each leaf over its endpoints. Many leaves wrap into rows.
const GUTTER = 58;
const MAX_LINES = 1200;
const MAX_ALARM_LINES = 8;
const MAX_SWITCHES_IN_ROW = 128;

const tierOf = (vertex) => (isSwitch(vertex) ? switches.tier[vertex - nEndpoints] : 0);
const bundleKey = (cable) => [cables.a[cable], cables.b[cable]].sort().join();

class FabricPicture {
  constructor(parent, width) {
    this.plot = new Plot(parent, width, "The fabric, in tiers");
    this.inner = width - GUTTER;
    this.boxes = new Map(); // by vertex
    this.tiles = new Map(); // by leaf: the switch with its endpoints
    this.rows = []; // of switches' vertices, from the top
    const trunks = range(cables.a.length).filter((c) => isSwitch(cables.a[c]) && isSwitch(cables.b[c]));
    this.bundles = [...groupBy(trunks, bundleKey).values()];
    this.uplinks = groupBy(trunks, (c) => (tierOf(cables.a[c]) <= tierOf(cables.b[c]) ? cables.a[c] : cables.b[c]));
    this.blamed = new Map(findings.filter((f) => f.kind === "switch").map((f) => [f.target, f.severity]));
    const count = endpointsOfLeaf.size;
    this.leavesInRow = count <= 32 ? count : 16 * Math.ceil(Math.sqrt(6 * count) / 16);
    this.dense = count > this.leavesInRow || this.bundles.length > MAX_LINES;
    const bottom = this.drawLeaves(this.drawUpperTiers(4));
    if (this.dense) this.drawBuses();
    this.drawBundles();
    this.plot.finish(bottom + (findings.length ? 36 : 4));
    pinFindings(this.plot, (place) => this.boxesOf(place));
  }

  drawUpperTiers(y) {
    // A switch with hosts is drawn over them, whatever its tier.
    const withHosts = new Set(range(cables.a.length).flatMap((c) => (isSwitch(cables.a[c]) && isSwitch(cables.b[c]) ? [] : [cables.a[c], cables.b[c]])));
    const upper = [...vertexOfSwitch.values()].filter((vertex) => !withHosts.has(vertex));
    // Switches that reach no endpoint have tier -1, and stand above the rest.
    const tiers = [...groupBy(upper, (vertex) => (tierOf(vertex) < 0 ? Infinity : tierOf(vertex)))].sort(([a], [b]) => b - a);
    for (const [tier, members] of tiers) {
      this.plot.text(0, y + 14, { 1: "no hosts", 2: "spines", 3: "cores", Infinity: "unjoined" }[tier] ?? `tier ${tier}`);
      const inRow = Math.min(members.length, MAX_SWITCHES_IN_ROW);
      const pitch = this.inner / inRow;
      const [w, h] = [Math.min(pitch * 0.86, 110), members.length > inRow ? 5 : 20];
      const step = h + (members.some((vertex) => this.uplinks.has(vertex)) ? 8 : 2);
      for (let first = 0; first < members.length; first += inRow, y += step) {
        const row = members.slice(first, first + inRow);
        row.forEach((vertex, i) => this.drawSwitch(vertex, { x: GUTTER + (i + 0.5) * pitch - w / 2, y, w, h }));
        this.rows.push(row);
      }
      y += this.dense ? 14 : 76;
    }
    return y;
  }

  drawSwitch(vertex, box) {
    const assumed = vertex < 0 || switches.assumed[vertex - nEndpoints];
    const name = nameOf(vertex) + (vertex >= 0 && assumed ? " (wiring not described)" : "");
    const sound = box.w < 36 ? "small-switch" : "switch";
    const tone = assumed ? "assumed" : ({ fail: "weaker", warn: "suspect" }[this.blamed.get(name)] ?? sound);
    const target = { describe: () => name, choose: () => visit(placeOfSwitch(vertex)) };
    this.boxes.set(vertex, box);
    this.plot.cell(box, tone, target);
    const [x, y] = centre(box);
    if (box.w >= 36 && box.h >= 16) this.plot.text(x, y + 4, shorten(name, box.w), `middle ${inkOn(tone)}`);
  }

  // Choose the largest cells that fit. Where there is room, they are wide enough for a name.
  cellGrid(tileWidth, height) {
    const most = [...endpointsOfLeaf.values()].reduce((n, members) => Math.max(n, members.length), 1);
    const across = Math.floor(tileWidth / 140);
    if (across && most <= 10 * across) {
      const columns = Math.ceil(most / 10);
      return { columns, w: tileWidth / columns, h: 25, gap: 3, lines: Math.ceil(most / columns), named: true };
    }
    let columns = Math.ceil(tileWidth / 30);
    while (columns < most && Math.ceil(most / columns) * (tileWidth / columns) > height) columns++;
    const size = tileWidth / columns;
    return { columns, w: size, h: size, gap: size > 8 ? 1.5 : size > 4 ? 0.6 : 0, lines: Math.ceil(most / columns) };
  }

  drawLeaves(y) {
    const leaves = [...endpointsOfLeaf.keys()];
    const nRows = Math.ceil(leaves.length / this.leavesInRow);
    const pitch = this.inner / this.leavesInRow;
    const w = Math.min(pitch * 0.86, leaves.length > 1 ? 300 : 600);
    const grid = this.cellGrid(w, nRows > 1 ? Math.max(12, 280 / nRows) : 170);
    const h = w >= 36 ? 20 : nRows > 1 ? 4 : 10;
    this.plot.text(0, y + Math.min(h, 14), "leaves");
    this.plot.text(0, y + h + 18, "endpoints");
    for (let first = 0; first < leaves.length; first += this.leavesInRow) {
      const row = leaves.slice(first, first + this.leavesInRow);
      row.forEach((leaf, i) => this.drawTile(leaf, { x: GUTTER + (i + 0.5) * pitch - w / 2, y, w, h }, grid));
      this.rows.push(row);
      y += h + grid.lines * grid.h + 16;
    }
    return y - 12;
  }

  drawTile(leaf, cap, grid) {
    this.drawSwitch(leaf, cap);
    const members = endpointsOfLeaf.get(leaf);
    const top = cap.y + cap.h + Math.max(1, 2 * grid.gap);
    const stretch = grid.gap / grid.columns;
    members.forEach((endpoint, i) => {
      const x = cap.x + (i % grid.columns) * (grid.w + stretch);
      const box = { x, y: top + Math.floor(i / grid.columns) * grid.h, w: grid.w + stretch - grid.gap, h: grid.h - grid.gap };
      const tone = toneOf(endpoints, endpoint);
      this.boxes.set(endpoint, box);
      this.plot.cell(box, tone, endpointTarget(endpoint));
      if (!grid.named && tone === "dead") this.plot.cross(box);
      if (!grid.named) return;
      this.plot.text(x + 6, box.y + 15, shorten(nameOf(endpoint), box.w - 46), inkOn(tone));
      this.plot.text(x + box.w - 6, box.y + 15, endpointFigure(endpoint), `end ${inkOn(tone)}`);
    });
    this.tiles.set(leaf, hull([cap, this.boxes.get(members.at(-1))]));
  }

  // Too many cables to draw: each switch gets one stub, in the colour of its worst uplink.
  drawBuses() {
    const joined = this.rows.filter((row) => row.some((vertex) => this.uplinks.has(vertex)));
    if (!joined.length) return;
    const top = this.boxes.get(this.rows[0][0]);
    const right = this.plot.width + 2;
    this.plot.line("bus", [GUTTER, centre(top)[1]], [right, centre(top)[1]], [right, this.boxes.get(joined.at(-1)[0]).y - 6]);
    for (const row of joined) {
      const y = this.boxes.get(row[0]).y - 6;
      this.plot.line("bus", [centre(this.boxes.get(row[0]))[0], y], [right, y]);
      for (const vertex of row.filter((v) => this.uplinks.has(v))) {
        const [x] = centre(this.boxes.get(vertex));
        this.plot.line(worstTone(cables, this.uplinks.get(vertex)), [x, y], [x, y + 6]);
      }
    }
  }

  drawBundles() {
    const toned = this.bundles.map((bundle) => [bundle[0], worstTone(cables, bundle)]);
    const alarming = toned.filter(([, tone]) => isAlarming(tone));
    const drawn = !this.dense ? toned : alarming.length <= MAX_ALARM_LINES ? alarming : [];
    for (const [cable, tone] of drawn) {
      const ends = this.lineOf(cable);
      if (ends) this.plot.line(tone + (drawn.length > 64 && !isAlarming(tone) ? " thin" : ""), ...ends);
    }
    this.lined = new Set(drawn.map(([cable]) => bundleKey(cable)));
  }

  // The upper and the lower end of the line for a cable between switches.
  lineOf(cable) {
    const ends = [cables.a[cable], cables.b[cable]].map((vertex) => this.boxes.get(vertex));
    if (!ends.every(Boolean)) return null;
    const [upper, lower] = ends.sort((a, b) => a.y - b.y);
    return [[centre(upper)[0], upper.y + upper.h], [centre(lower)[0], lower.y]];
  }

  boxesOf(place) {
    // A cable is ringed on its line, off the middle, where many cross. Its switches are not at fault.
    if (place.kind === "cable" && place.cables.length && place.cables.every((c) => this.lined.has(bundleKey(c)))) {
      const along = ([from, to], axis) => from[axis] + 0.62 * (to[axis] - from[axis]);
      const lines = place.cables.map((cable) => this.lineOf(cable)).filter(Boolean);
      return lines.map((line) => ({ x: along(line, 0), y: along(line, 1), w: 0, h: 0 }));
    }
    const whole = (vertex) => (place.kind === "uplinks" ? null : this.tiles.get(vertex)) ?? this.boxes.get(vertex);
    if (place.switches.length) return place.switches.map(whole).filter(Boolean);
    if (place.endpoints.length > MAX_RINGS) {
      return [...new Set(place.endpoints.map((e) => endpoints.leaf[e]))].map(whole).filter(Boolean);
    }
    const vertices = place.endpoints.length ? place.endpoints : place.cables.flatMap((c) => [cables.a[c], cables.b[c]]);
    return vertices.map((vertex) => this.boxes.get(vertex)).filter(Boolean);
  }
}
