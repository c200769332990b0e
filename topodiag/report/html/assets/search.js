// Find a host or a switch by any part of its name.
const MAX_MATCHES = 10;

function listenToSearch() {
  const [input, list] = [document.getElementById("search"), document.getElementById("matches")];
  const parts = [
    ...[...endpointsOfNode.keys()].map((node) => ({ name: nodes.name[node], place: () => placeOfNode(node) })),
    ...[...vertexOfSwitch].map(([name, vertex]) => ({ name, place: () => placeOfSwitch(vertex) })),
  ];

  // A whole name wins over the longer ones that hold it. `node/rail` and `node.domain` find the node.
  function matches() {
    const query = input.value.trim().toLowerCase();
    const whole = [query, query.split("/")[0], query.split(/[./]/)[0]];
    const exact = parts.filter((part) => whole.includes(part.name.toLowerCase()));
    const partial = parts.filter((part) => part.name.toLowerCase().includes(query) && !exact.includes(part));
    return query ? [...exact, ...partial] : null;
  }

  function go(part) {
    list.replaceChildren();
    visit(part.place());
  }

  input.addEventListener("input", () => {
    const found = matches();
    const buttons = (found ?? []).slice(0, MAX_MATCHES).map((part) => html("button", { onclick: () => go(part) }, part.name));
    list.replaceChildren(...buttons);
    if (found?.length === 0) list.append(html("p", { className: "quiet" }, "No host or switch has that name."));
    if (found?.length > MAX_MATCHES) list.append(html("p", { className: "quiet" }, `and ${found.length - MAX_MATCHES} more`));
    choose(found?.length === 1 ? found[0].place() : null);
  });
  input.addEventListener("keydown", (event) => {
    const [first] = event.key === "Enter" ? (matches() ?? []) : [];
    if (first) go(first);
  });
  document.addEventListener("click", (event) => event.target === input || list.replaceChildren());
}
