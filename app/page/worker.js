// Calls to the worker, and what its failures mean to someone at this page.

const byId = (id) => document.getElementById(id);
const count = (number) => Math.round(number).toLocaleString("en");

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// A proxy may serve the page under any prefix, with or without the final slash.
const root = location.origin + location.pathname.replace(/\/?$/, "/");

class Problem extends Error {} // its message is fit to show

function explain(status, error, hasToken) {
  const message = error?.message ?? "";
  if (status === 401) {
    return hasToken ? "That token is wrong. Correct it above." : "This worker needs a token. Enter it above.";
  }
  if (status === 413 || error?.code === "context_length_exceeded") {
    return "This is too long for the model. Shorten the message, or start a new chat.";
  }
  if (error?.code === "insufficient_capacity") {
    // Orchestrators need one code for every refusal, so only the message tells a drain from a full gate.
    if (message.includes("shutting down")) return "The worker is shutting down. Send it again once it is back.";
    return "The worker has no room just now. Send it again in a moment.";
  }
  if ([429, 502, 503, 504].includes(status)) return "The worker is busy or away. Send it again in a moment."; // a proxy
  return `The worker could not answer: ${message || `status ${status}`}.`;
}

async function call(route, options = {}) {
  const headers = { "Content-Type": "application/json" };
  const token = byId("token").value.trim().replace(/[\0\r\n]/g, "");
  // A header holds bytes, and the worker compares them with its token's UTF-8.
  if (token) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}`;
  const response = await fetch(root + route, { ...options, headers }).catch(() => {
    throw new Problem("The worker cannot be reached. Check that it is running, then send again.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Problem(explain(response.status, body?.error ?? { message: body?.detail?.msg }, Boolean(token)));
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(() => ({ done: true }));
  let partial = "";
  for (let read = await next(); !read.done; read = await next()) {
    const lines = (partial + read.value).split("\n");
    partial = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Problem(explain(500, event.error));
      yield event;
    }
  }
  throw new Problem("The connection broke before the reply was complete.");
}
