// The side panel, refreshed from /status every second.

const speeds = Array(60).fill(0);
let previous = null;

const RETRIEVAL = {
  embed: { purpose: "An embedding model", route: "v1/embeddings", body: { input: ["The sky is blue."] } },
  rerank: {
    purpose: "A reranker",
    route: "v1/rerank",
    body: { query: "What colour is grass?", documents: ["It is late.", "It is green."] },
  },
};

function showList(id, entries) {
  const cells = Object.entries(entries).flatMap(([name, value]) => [element("dt", name), element("dd", value)]);
  // Replacing what has not changed would drop the reader's selection.
  if (byId(id).textContent !== cells.map((cell) => cell.textContent).join("")) byId(id).replaceChildren(...cells);
}

function showState(state, reason = "") {
  byId("state").textContent = state;
  byId("state").dataset.state = state;
  showText("reason", reason);
}

function clearFigures() {
  previous = null;
  speeds.fill(0);
  byId("history").removeAttribute("points");
  for (const id of ["speed", "places", "cache", "batch"]) byId(id).textContent = "–";
  for (const id of ["places-bar", "cache-bar"]) byId(id).value = 0;
  for (const id of ["devices", "details"]) showList(id, {});
}

function showSpeed(tokens) {
  const now = { tokens, seconds: performance.now() / 1000 };
  if (previous) {
    // The count starts again when the worker does.
    speeds.push(Math.max(0, now.tokens - previous.tokens) / (now.seconds - previous.seconds));
    speeds.shift();
    byId("speed").textContent = count(speeds.at(-1));
    const top = Math.max(1, ...speeds);
    const points = speeds.map((speed, x) => `${x},${19.5 - (19 * speed) / top}`);
    byId("history").setAttribute("points", `0,21 ${points.join(" ")} 59,21`);
  }
  previous = now;
}

function showText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

// In place of the chat, for a model that is not meant for one.
function showRetrieval(retrieval, needsToken) {
  byId("chat").hidden = Boolean(retrieval);
  byId("retrieval").hidden = !retrieval;
  showText("speed-unit", retrieval ? "tokens read a second" : "tokens a second, all streams");
  if (!retrieval) return;
  const lines = [`curl ${root}${retrieval.route}`, `-d '${JSON.stringify(retrieval.body)}'`];
  if (needsToken) lines.push('-H "Authorization: Bearer $AUTH_TOKEN"');
  showText("purpose", retrieval.purpose);
  showText("example", lines.join(" \\\n  "));
}

function showStatus(status) {
  // A worker that has loaded, is sound and is not ready can only be draining.
  const unready = { LOADING: "loading", ERROR: "error" }[status.status] ?? "draining";
  const state = status.ready ? "ready" : unready;
  showState(state, status.failure ? `The worker cannot serve: ${status.failure}.` : "");
  byId("sign-in").hidden = !status.auth_required;
  byId("model").textContent = status.model;
  const model = status.engine;
  if (!model || status.failure) return clearFigures();
  byId("places").textContent = `${status.in_flight} of ${status.capacity}`;
  byId("places-bar").value = status.in_flight / status.capacity;
  byId("cache").textContent = `${count(100 * status.cache_usage)}%`;
  byId("cache-bar").value = status.cache_usage;
  byId("batch").textContent = status.batch_size;
  byId("cache-use").hidden = !model.cache_tokens;
  byId("attach").hidden = !model.vision;
  const retrieval = RETRIEVAL[model.tasks[0]];
  showRetrieval(retrieval, status.auth_required);
  showSpeed(retrieval ? status.prompt_tokens : status.completion_tokens);
  showList("devices", model.device_map);
  showList("details", {
    Precision: model.dtype + (model.quantization === "none" ? "" : `, ${model.quantization} weights`),
    ...(model.vision && { Reads: "text and images" }),
    Context: `${count(model.max_model_len)} tokens`,
    ...(model.cache_tokens && { "KV cache": `${count(model.cache_tokens)} tokens` }),
    ...(model.embedding_dimensions && { Dimensions: count(model.embedding_dimensions) }),
    Kernels: model.kernels.join(", ") || "none",
  });
}

async function refresh() {
  try {
    showStatus(await (await call("status", { signal: AbortSignal.timeout(5000) })).json());
  } catch {
    showState("unreachable", "The worker does not answer. It may have stopped, or be restarting.");
    clearFigures();
  }
  setTimeout(refresh, 1000);
}

refresh();
