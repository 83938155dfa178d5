// The workers' live load.

function showWorkers({ pending, active, workers }) {
  byId("queue").textContent = `${active} running, ${pending} waiting`;
  byId("workers").replaceChildren(...workers.map(workerRow));
}

function showNoWorkers(reason) {
  byId("queue").textContent = reason;
  byId("workers").replaceChildren();
}

function workerRow({ id, role, state, device, host, free_pages: free, total_pages: total }) {
  const used = total - free;
  const share = total ? (100 * used) / total : 0;
  const load = state === "ready" ? `KV ${share.toFixed(share && share < 10 ? 1 : 0)}%` : state;
  return element(
    "li",
    { title: `${used} of ${total} KV pages in use on ${host ?? "an unknown host"}` },
    element("span", {}, `#${id} ${role}${device ? `, ${device}` : ""}`),
    element("span", { className: `load ${state}` }, load),
    element("progress", { max: total || 1, value: used, ariaLabel: `KV pages in use on worker ${id}` }),
  );
}
