// The report's data, and the places in it that a reader can choose.

// Vertices are numbered as in the topology: the endpoints, then the switches.
const ARRAYS = { u1: Uint8Array, u2: Uint16Array, i4: Int32Array, f4: Float32Array };
const [UNTESTED, OK, SUSPECT, WEAK] = [0, 1, 2, 3];
const STATUS_WORDS = ["not verified", "ok", "suspect", "weak"];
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

function threeDigits(value) {
  if (!Number.isFinite(value)) return "–";
  return value >= 99.95 || value === 0 ? value.toFixed(0) : value.toPrecision(3);
}

const percent = (share) => (Number.isFinite(share) ? `${Math.round(100 * share)}%` : "–");
const linePercent = (share) => (share > 0 && share < 0.01 ? `${Number((100 * share).toPrecision(1))}%` : percent(share));
// A pooled cable's bandwidth is a share of its group's, and says nothing of that one cable.
const shareOf = (parts, i) => (parts.pooled?.[i] ? NaN : parts.measured[i] / parts.expected[i]);
// To match its peers is no 100%, where the line rate says what it is.
const worthShowing = (share, lineShare) => (Number.isFinite(lineShare) && share >= data.lowShare ? NaN : share);
const isDead = (parts, i) => parts.measured[i] === 0 && !parts.pooled?.[i] && (parts === pairs || parts.status[i] === WEAK);
const isUncompared = (parts, i) => parts.status[i] === OK && parts.measured[i] > 0 && Number.isNaN(parts.expected[i]);
const isVouchedFor = (parts, i) => parts.status[i] === UNTESTED && !data.inspection && Boolean(parts.verified?.[i]);
const isAssumed = (vertex) => isSwitch(vertex) && Boolean(switches.assumed[vertex - nEndpoints]);

// The status picks the hue and the share the shade, so an idle uplink never looks like a fault.
function toneOf(parts, i) {
  const [status, share] = [parts.status[i], shareOf(parts, i)];
  if (isDead(parts, i)) return "dead";
  if (isVouchedFor(parts, i) || (isUncompared(parts, i) && !parts.pooled?.[i])) return "uncompared";
  const under = (limit) => share < limit || parts.lineShare[i] < limit;
  if (status === OK) return under(0.8) ? "ok-lowest" : under(0.9) ? "ok-lower" : "ok";
  if (status === WEAK) return share < 0.6 ? "weaker" : "weak";
  return status === SUSPECT ? "suspect" : "untested";
}

// Parts that are drawn as one look healthy only if each of them is verified.
function worstTone(parts, indices) {
  const tones = new Set(indices.map((i) => toneOf(parts, i)));
  const worst = TONES.findLast((tone) => tones.has(tone)) ?? "untested";
  return !isAlarming(worst) && tones.has("untested") ? "untested" : worst;
}

const isAlarming = (tone) => TONES.indexOf(tone) >= TONES.indexOf("suspect");
const inkOn = (tone) => ({ weaker: "on-dark", dead: "on-dark", switch: "on-dark", untested: "on-hatch" })[tone] ?? "on-light";

function statusOf(parts, i) {
  const ending = parts.endings?.[parts.ending[i]];
  if (isDead(parts, i)) return ending ? `dead: ${ending}` : "dead";
  if (ending) return ending;
  if (isVouchedFor(parts, i)) return "verified by an audit or counters";
  if (isUncompared(parts, i)) return "not compared";
  if (parts !== pairs) return STATUS_WORDS[parts.status[i]];
  return parts.status[i] === WEAK ? "slow" : shareOf(parts, i) < data.lowShare ? "ok, though low" : "ok";
}

function describe(parts, i) {
  const status = statusOf(parts, i);
  if (!Number.isFinite(parts.measured[i])) return status;
  const ofExpected = worthShowing(shareOf(parts, i), parts.lineShare[i]);
  const share = Number.isFinite(ofExpected) ? `, ${percent(ofExpected)} of expected` : "";
  const ofLine = Number.isFinite(parts.lineShare?.[i]) ? `, ${linePercent(parts.lineShare[i])} of the line rate` : "";
  return `${threeDigits(parts.measured[i])} GB/s${share}${ofLine}: ${status}`;
}

// What a reader can choose. A place has a `label`, and its `endpoints`, `switches`, `cables` and `pairs`.
const allPairs = range(pairs.src.length);
const nodeByName = new Map(nodes.name.map((name, node) => [name, node]));

function findingsBy(partsOf) {
  const numbers = new Map();
  findings.forEach((finding, i) => partsOf(finding).forEach((part) => numbers.set(part, [...(numbers.get(part) ?? []), i])));
  return numbers;
}

const findingsAtEndpoint = findingsBy((finding) => (finding.part === "uplinks" ? [] : finding.endpoints));
const findingsOfCable = findingsBy((finding) => (finding.onEachCable ? finding.cables : []));

function pairsWhere(members, wanted) {
  const own = new Uint8Array(nEndpoints);
  for (const endpoint of members) own[endpoint] = 1;
  return allPairs.filter((pair) => wanted(own[pairs.src[pair]], own[pairs.dst[pair]], pair));
}

const pairsAt = (members) => pairsWhere(members, (sends, receives) => sends || receives);
const isFaulty = (pair) => pairs.status[pair] === WEAK || pairs.ending[pair] !== 0;
const staysInNode = (pair) => endpoints.node[pairs.src[pair]] === endpoints.node[pairs.dst[pair]];

// Keep the pairs that pass a test, unless none does.
function narrowed(members, wanted) {
  const kept = members.filter(wanted);
  return kept.length ? kept : members;
}

function pairsOfFinding({ pairs: which, endpoints: members }) {
  if (!which) return [];
  if (which === "between") {
    const between = pairsWhere(members, (sends, receives) => sends && receives);
    return members.length > 2 ? between.filter(isFaulty) : between;
  }
  const alike = narrowed(pairsAt(members).filter(isFaulty), (pair) => staysInNode(pair) === (which === "inside"));
  // A pair with a partner that has a fault of its own shows that one too.
  const own = new Set(members);
  const isClear = (e) => own.has(e) || !findingsAtEndpoint.get(e)?.some((i) => findings[i].pairs === which);
  return narrowed(alike, (pair) => isClear(pairs.src[pair]) && isClear(pairs.dst[pair]));
}

function placeOfFinding(index) {
  const finding = findings[index];
  // A switch's port is shown at the switch only if no endpoint is cabled to it.
  const atSwitch = finding.switch !== null && (finding.part !== "port" || !finding.endpoints.length);
  let found = null;
  return {
    finding,
    part: finding.part,
    severity: finding.severity,
    label: `${index + 1} · ${finding.label}`,
    endpoints: [...finding.endpoints],
    cables: [...finding.cables],
    switches: atSwitch ? [finding.switch] : [],
    // Pins need no pairs, and there may be many of both.
    get pairs() {
      return (found ??= pairsOfFinding(finding));
    },
  };
}

function placeOfEndpoints(label, members) {
  const described = cablesAt(members).filter((cable) => !isAssumed(cables.a[cable]) && !isAssumed(cables.b[cable]));
  return { label, endpoints: members, switches: [], cables: described, pairs: pairsAt(members) };
}

const placeOfNode = (node) => placeOfEndpoints(nodes.name[node], endpointsOfNode.get(node));

function placeOfPair(src, dst) {
  const both = pairsWhere([src, dst], (sends, receives) => sends && receives);
  both.sort((a, b) => (pairs.src[b] === src) - (pairs.src[a] === src));
  return { label: `${nameOf(src)} → ${nameOf(dst)}`, isPair: true, endpoints: [src, dst], switches: [], cables: [], pairs: both };
}

function placeOfSwitch(vertex) {
  const members = endpointsOfLeaf.get(vertex) ?? [];
  const described = vertex < 0 || isAssumed(vertex) ? [] : cablesAt([vertex]);
  return { label: nameOf(vertex), endpoints: members, switches: [vertex], cables: described, pairs: [] };
}

// Return a function that gives the place of a switch, a node or an endpoint, if the report has one so named.
function placeNamed(name) {
  if (vertexOfSwitch.has(name)) return () => placeOfSwitch(vertexOfSwitch.get(name));
  const node = nodeByName.get(name);
  const endpoint = shownEndpoints.find((member) => nameOf(member) === name);
  if (endpoint !== undefined) return () => placeOfEndpoints(name, [endpoint]);
  return endpointsOfNode.has(node) ? () => placeOfNode(node) : null;
}

function findingsAt(place) {
  const named = range(findings.length).filter((i) => place.switches.includes(findings[i].switch) || findings[i].names.includes(place.label));
  const onCables = place.cables.flatMap((cable) => findingsOfCable.get(cable) ?? []);
  const lists = place.endpoints.map((endpoint) => findingsAtEndpoint.get(endpoint) ?? []);
  // A pair has a path's finding only if both its ends do.
  const atEndpoints = lists.flat().filter((i) => !place.isPair || findings[i].part !== "path" || lists.every((list) => list.includes(i)));
  return [...new Set([...named, ...onCables, ...atEndpoints])].sort((a, b) => a - b);
}

// An endpoint's bandwidth is that of its NIC, which a fault between the GPUs of its node does not touch.
function failsOnlyInNode(endpoint) {
  const own = findingsAtEndpoint.get(endpoint) ?? [];
  return own.length > 0 && own.every((i) => findings[i].pairs === "inside");
}

function endpointText(endpoint) {
  if (failsOnlyInNode(endpoint)) return "in node";
  return isDead(endpoints, endpoint) ? "dead" : threeDigits(endpoints.measured[endpoint]);
}

function endpointTarget(endpoint) {
  const describeIt = () => {
    const own = (findingsAtEndpoint.get(endpoint) ?? []).slice(0, 3).map((i) => `${i + 1} · ${findings[i].label}`);
    const state = failsOnlyInNode(endpoint) ? ["A fault between this node's GPUs"] : data.inspection ? [] : [describe(endpoints, endpoint)];
    return [`${nameOf(endpoint)} on ${nameOf(endpoints.leaf[endpoint])}`, ...state, ...own].join("\n");
  };
  return { describe: describeIt, choose: () => visit(placeOfEndpoints(nameOf(endpoint), [endpoint])) };
}
