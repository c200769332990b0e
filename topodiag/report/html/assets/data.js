// The report's data. Vertices are numbered as in the topology: the endpoints, then the switches.
const ARRAYS = { u1: Uint8Array, u2: Uint16Array, i4: Int32Array, f4: Float32Array };
const [UNTESTED, OK, SUSPECT, WEAK] = [0, 1, 2, 3];
const STATUS_WORDS = ["untested", "ok", "suspect", "weak"];
// From least to most alarming, which is also the order of drawing.
const TONES = ["untested", "uncompared", "ok", "ok-lower", "ok-lowest", "suspect", "weak", "weaker", "dead"];

function unpack(_key, value) {
  if (!value?.packed) return value;
  const text = atob(value.base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new ARRAYS[value.packed](bytes.buffer);
}

const data = JSON.parse(document.getElementById("data").textContent, unpack);
const { nodes, endpoints, switches, cables, pairs, findings } = data;
const nEndpoints = endpoints.node.length;

const range = (length) => Array.from({ length }, (_, i) => i);
const isSwitch = (vertex) => vertex >= nEndpoints;
const shownEndpoints = range(nEndpoints).filter((e) => endpoints.shown[e]);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

const endpointsOfNode = groupBy(shownEndpoints, (e) => endpoints.node[e]);
// In the topology's order. Endpoints with no switch are under -1.
const endpointsOfLeaf = new Map([...groupBy(shownEndpoints, (e) => endpoints.leaf[e])].sort(([a], [b]) => a - b));
const vertexOfSwitch = new Map(switches.name.map((name, i) => [name, nEndpoints + i]));

function nameOf(vertex) {
  if (vertex < 0) return "no switch";
  if (isSwitch(vertex)) return switches.name[vertex - nEndpoints];
  return `${nodes.name[endpoints.node[vertex]]}/${data.rails[endpoints.rail[vertex]]}`;
}

function rackOf(vertex) {
  return (isSwitch(vertex) ? switches.rack[vertex - nEndpoints] : nodes.rack[endpoints.node[vertex]]) ?? "";
}

function cablesAt(vertices) {
  const wanted = new Set(vertices);
  return range(cables.a.length).filter((c) => wanted.has(cables.a[c]) || wanted.has(cables.b[c]));
}

function figure(value) {
  if (!Number.isFinite(value)) return "–";
  return value >= 99.95 || value === 0 ? value.toFixed(0) : value.toPrecision(3);
}

const percent = (share) => (Number.isFinite(share) ? `${Math.round(100 * share)}%` : "–");
const linePercent = (share) => (share > 0 && share < 0.01 ? `${Number((100 * share).toPrecision(1))}%` : percent(share));
// A pooled cable's figure is a share of its group's, and says nothing of that one cable.
const shareOf = (parts, i) => (parts.pooled?.[i] ? NaN : parts.measured[i] / parts.expected[i]);
const isDead = (parts, i) => parts.measured[i] === 0 && !parts.pooled?.[i] && (parts === pairs || parts.status[i] === WEAK);
const isUncompared = (parts, i) => parts.status[i] === OK && parts.measured[i] > 0 && Number.isNaN(parts.expected[i]);
const isAssumed = (vertex) => isSwitch(vertex) && Boolean(switches.assumed[vertex - nEndpoints]);

// The status picks the hue and the share the shade, so an idle uplink never looks like a fault.
function toneOf(parts, i) {
  const [status, share] = [parts.status[i], shareOf(parts, i)];
  if (isDead(parts, i)) return "dead";
  if (isUncompared(parts, i) && !parts.pooled?.[i]) return "uncompared";
  if (status === OK) return share < 0.85 ? "ok-lowest" : share < 0.95 ? "ok-lower" : "ok";
  if (status === WEAK) return share < 0.6 ? "weaker" : "weak";
  return STATUS_WORDS[status];
}

function worstTone(parts, indices) {
  return TONES[indices.reduce((worst, i) => Math.max(worst, TONES.indexOf(toneOf(parts, i))), 0)];
}

const isAlarming = (tone) => TONES.indexOf(tone) >= TONES.indexOf("suspect");
const inkOn = (tone) => ({ weaker: "on-dark", dead: "on-dark", switch: "on-dark", untested: "on-hatch" })[tone] ?? "on-light";

function statusOf(parts, i) {
  const ending = parts.endings?.[parts.ending[i]];
  if (isDead(parts, i)) return ending ? `dead: ${ending}` : "dead";
  if (ending) return ending;
  if (isUncompared(parts, i)) return "not compared";
  if (parts !== pairs) return STATUS_WORDS[parts.status[i]];
  return parts.status[i] === WEAK ? "slow" : shareOf(parts, i) < data.lowShare ? "ok, though low" : "ok";
}

function describe(parts, i) {
  const status = statusOf(parts, i);
  if (!Number.isFinite(parts.measured[i])) return status;
  const share = Number.isFinite(shareOf(parts, i)) ? `, ${percent(shareOf(parts, i))} of expected` : "";
  const ofLine = Number.isFinite(parts.lineShare?.[i]) ? `, ${linePercent(parts.lineShare[i])} of the line rate` : "";
  return `${figure(parts.measured[i])} GB/s${share}${ofLine}: ${status}`;
}
