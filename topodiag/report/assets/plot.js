// What every picture is drawn with: SVG shapes, and the pins that show findings on them.

// Users' text only ever enters the page as text nodes.
const CHARACTER_WIDTH = 6.2;
const MIN_ALARM_SIZE = 6;
const tip = document.getElementById("tip");

// Pictures follow the reader's choice until they are drawn anew, as they are for paper.
let choiceFollowers = [];

function html(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function svg(parent, tag, attributes = {}) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return parent.appendChild(element);
}

// Names differ at their ends, so the middle is what goes.
function shorten(text, width) {
  const room = Math.max(3, Math.floor(width / CHARACTER_WIDTH));
  if (text.length <= room) return text;
  const head = Math.floor((room - 1) / 3);
  return `${text.slice(0, head)}…${text.slice(head + 1 - room)}`;
}

const centre = (box) => [box.x + box.w / 2, box.y + box.h / 2];
const holds = (box, x, y) => x >= box.x && x <= box.x + box.w && y >= box.y && y <= box.y + box.h;

// An SVG in which all shapes of one class are one path, so that 100,000 cells stay quick.
class Plot {
  constructor(parent, width, label) {
    this.width = width;
    this.root = svg(parent, "svg", { role: "img", "aria-label": label });
    this.root.style.maxWidth = `${width}px`;
    this.shapes = svg(this.root, "g");
    this.paths = new Map();
    this.targets = [];
    this.root.addEventListener("mousemove", (event) => this.hover(event));
    this.root.addEventListener("mouseleave", () => (tip.hidden = true));
    this.root.addEventListener("click", (event) => this.targetAt(event)?.choose?.());
  }

  add(classes, path) {
    this.paths.set(classes, (this.paths.get(classes) ?? "") + path);
  }

  // A target has `describe()` for the tip, and may have `choose()` for a click. It is as large as it is drawn.
  cell(box, tone, target, classes = "") {
    const grow = isAlarming(tone) ? Math.max(0, MIN_ALARM_SIZE - Math.max(box.w, box.h)) : 0;
    const [x, y, w, h] = [box.x - grow / 2, box.y - grow / 2, box.w + grow, box.h + grow].map((v) => +v.toFixed(2));
    this.add(`cells ${tone} ${classes}`.trim(), `M${x} ${y}h${w}v${h}h${-w}z`);
    if (target) this.targets.push({ box: { x, y, w, h }, depth: TONES.indexOf(tone), ...target });
  }

  // Tells a dead cell from a slow one without colour, where there is no room for the word.
  cross(box) {
    const [[x, y], r] = [centre(box), Math.max(1.5, 0.3 * Math.min(box.w, box.h, 20))];
    this.add("cross", `M${x - r} ${y - r}l${2 * r} ${2 * r}m0 ${-2 * r}l${-2 * r} ${2 * r}`);
  }

  line(classes, ...points) {
    this.add(`lines ${classes}`, `M${points.map(([x, y]) => `${x.toFixed(1)} ${y.toFixed(1)}`).join("L")}`);
  }

  text(x, y, text, classes = "", parent = this.root) {
    const element = svg(parent, "text", { x, y, class: classes });
    element.textContent = text;
    return element;
  }

  finish(height) {
    this.height = height;
    this.root.setAttribute("viewBox", `0 0 ${this.width} ${height}`);
    const layer = (classes) => (TONES.length + 1) * ({ cells: 1, cross: 2, outline: 2 }[classes.split(" ")[0]] ?? 0);
    const depth = (classes) => layer(classes) + TONES.indexOf(classes.split(" ")[1]);
    for (const classes of [...this.paths.keys()].sort((a, b) => depth(a) - depth(b))) {
      svg(this.shapes, "path", { class: classes, d: this.paths.get(classes) });
    }
  }

  targetAt(event) {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(this.root.getScreenCTM().inverse());
    const flagsHidden = this.root.classList.contains("focused");
    const hits = this.targets.filter(({ box, isFlag }) => !(isFlag && flagsHidden) && holds(box, x, y));
    const distance = ({ box }) => Math.hypot(x - centre(box)[0], y - centre(box)[1]);
    // Whatever is drawn on top; of cells in one colour that overlap, the nearest.
    return hits.findLast((hit) => hit.isFlag) ?? hits.sort((a, b) => b.depth - a.depth || distance(a) - distance(b))[0];
  }

  hover(event) {
    const target = this.targetAt(event);
    this.root.style.cursor = target?.choose ? "pointer" : "";
    tip.hidden = !target;
    if (!target) return;
    tip.textContent = target.describe();
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${event.clientY + 16}px`;
  }
}

// Rings and flags that stay the same size however large the fabric is, so a fault is always in sight.
const MAX_FULL_FLAGS = 4; // with more findings than this, most flags hold only the number
const MAX_RINGED_FINDINGS = 30; // with more, pins would hide the colours
const MAX_RINGS = 32;
const MIN_RING = 16;
const FLAG_HEIGHT = 20;
const FEW_CELLS = 100;

// Fonts differ from machine to machine, and a flag must hold its text in any.
const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `700 12px ${getComputedStyle(document.body).fontFamily}`;

function ringAround(box) {
  const [w, h] = [Math.max(box.w + 5, MIN_RING), Math.max(box.h + 5, MIN_RING)];
  const [x, y] = centre(box);
  return { x: x - w / 2, y: y - h / 2, w, h };
}

function hull(boxes) {
  const [x, y] = [Math.min(...boxes.map((b) => b.x)), Math.min(...boxes.map((b) => b.y))];
  const [right, bottom] = [Math.max(...boxes.map((b) => b.x + b.w)), Math.max(...boxes.map((b) => b.y + b.h))];
  return { x, y, w: right - x, h: bottom - y };
}

const overlap = (a, b) => a.x < b.x + b.w && b.x < a.x + a.w && a.y < b.y + b.h && b.y < a.y + a.h;
const attributesOf = (box) => ({ x: box.x, y: box.y, width: box.w, height: box.h, rx: 5 });

// Neighbours share one ring.
function ringsAround(boxes) {
  const rings = [];
  for (const ring of boxes.map(ringAround)) {
    if (rings.length && overlap(rings.at(-1), ring)) rings.push(hull([rings.pop(), ring]));
    else rings.push(ring);
  }
  return rings;
}

// Return the nearest place that hides no other pin and, where cells are few enough to read, no cell.
function flagPlace(plot, ring, w, taken) {
  const [x, y] = centre(ring);
  const h = FLAG_HEIGHT;
  const places = range(7).flatMap((step) => {
    const gap = 10 + step * (h + 4);
    return [
      { x: x - w / 2, y: ring.y + ring.h + gap },
      { x: ring.x + ring.w + gap, y: y - h / 2 },
      { x: ring.x - gap - w, y: y - h / 2 },
      { x: x - w / 2, y: ring.y - gap - h },
    ];
  });
  const free = places
    .map((place) => ({ x: Math.max(0, Math.min(place.x, plot.width - w)), y: place.y, w, h }))
    .filter((box) => box.y >= 0 && box.y + h <= plot.height && !taken.some((other) => overlap(box, other)));
  const readable = plot.targets.length <= FEW_CELLS ? plot.targets.filter((target) => !target.isFlag) : [];
  return free.find((box) => !readable.some((cell) => overlap(box, cell.box))) ?? free[0];
}

// Each pin has `boxes`, `classes` and `label`; those that are findings also have `choose()`.
function drawPins(plot, layer, pins) {
  const placed = pins.map((pin) => ({ ...pin, rings: ringsAround(pin.boxes) })).filter((pin) => pin.rings.length);
  const taken = placed.flatMap((pin) => pin.rings.slice(0, MAX_RINGS));
  const [leaders, rings, flags] = range(3).map(() => svg(layer, "g"));
  placed.forEach((pin) => {
    const group = (parent) => svg(parent, "g", { class: `pin ${pin.classes}` });
    const ringed = group(rings);
    for (const ring of pin.rings.length <= MAX_RINGS ? pin.rings : []) {
      for (const part of ["halo", "ring"]) svg(ringed, "rect", { class: part, ...attributesOf(ring) });
    }
    const label = shorten(pin.label, 280);
    const flag = flagPlace(plot, pin.rings[0], ruler.measureText(label).width + 14, taken);
    if (!flag) return;
    taken.push(flag);
    const [ring, [x, y]] = [pin.rings[0], centre(flag)];
    const edge = [Math.max(ring.x, Math.min(x, ring.x + ring.w)), Math.max(ring.y, Math.min(y, ring.y + ring.h))];
    svg(group(leaders), "path", { class: "leader", d: `M${edge}L${x},${y}` });
    const flagged = group(flags);
    svg(flagged, "rect", { class: "flag", ...attributesOf(flag) });
    plot.text(x, y + 4, label, "middle", flagged);
    if (pin.choose) plot.targets.push({ box: flag, isFlag: true, describe: () => "Show why", choose: pin.choose });
  });
}

// Pin the findings on a picture, and keep it in step with the reader's choice. `boxesOf` takes a place.
function pinFindings(plot, boxesOf) {
  const pinned = findings.length <= MAX_RINGED_FINDINGS ? findings : findings.slice(0, MAX_FULL_FLAGS);
  const pins = pinned.map((finding, i) => ({
    // Many paths would ring nearly every node, though no node is to blame.
    boxes: finding.part === "path" && findings.length > MAX_FULL_FLAGS ? [] : boxesOf(placeOfFinding(i)),
    classes: finding.severity,
    label: pinned.length <= MAX_FULL_FLAGS || i === 0 ? `${i + 1} · ${finding.label}` : `${i + 1}`,
    choose: () => chooseFinding(i),
  }));
  drawPins(plot, svg(plot.root, "g", { class: "pins" }), pins);
  const layer = svg(plot.root, "g", { class: "choice" });
  choiceFollowers.push((place) => {
    layer.replaceChildren();
    plot.root.classList.toggle("focused", Boolean(place));
    if (place) drawPins(plot, layer, [{ boxes: boxesOf(place), classes: place.severity ?? "chosen", label: place.label }]);
  });
}
