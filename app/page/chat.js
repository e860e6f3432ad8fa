// The chat box. The conversation lives in this tab only, and outlasts a reload.

// The API's default temperature of 1 makes small models ramble.
const SETTINGS = { temperature: 0.3, max_tokens: 4096, stream: true, stream_options: { include_usage: true } };

let turns = [];
let cleared = []; // the turns that "New chat" removed, until a message is sent
let running = null; // the AbortController of the reply in progress

const isAnswered = (turn) => Boolean(turn.answer.trim());

function setRunning(controller) {
  running = controller;
  // Send and Stop hide each other, and a hidden button would lose the focus.
  if ([byId("send"), byId("stop")].includes(document.activeElement)) byId("prompt").focus();
  byId("clear").disabled = Boolean(controller);
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

function setCleared(removed) {
  cleared = removed;
  byId("undo").hidden = !cleared.length;
}

function showAll() {
  log.replaceChildren(...turns.map(turnView));
  scrollToEnd();
}

function cutNote(turn, tokens) {
  if (tokens < SETTINGS.max_tokens) return "Cut short: the model's context is full. Start a new chat.";
  if (isAnswered(turn)) return "Cut short at this page's limit. Ask the model to go on.";
  return "Cut short at this page's limit, before the model had an answer. Try a simpler question.";
}

function userMessage({ question, images }) {
  if (!images.length) return { role: "user", content: question };
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  if (question) parts.push({ type: "text", text: question });
  return { role: "user", content: parts };
}

async function streamReply(turn, view) {
  const earlier = turns.filter(isAnswered).flatMap((old) => [userMessage(old), { role: "assistant", content: old.answer }]);
  const body = JSON.stringify({ messages: [...earlier, userMessage(turn)], ...SETTINGS });
  const sent = performance.now();
  let firstOutput, finishReason, pendingFrame;
  let tokens = 0;
  const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
  for await (const chunk of events(response)) {
    const { delta = {}, finish_reason } = chunk.choices[0] ?? {};
    turn.reasoning += delta.reasoning_content ?? "";
    turn.answer += delta.content ?? "";
    if (turn.reasoning || turn.answer) firstOutput ??= performance.now();
    finishReason ??= finish_reason;
    tokens = chunk.usage?.completion_tokens ?? tokens;
    pendingFrame ??= requestAnimationFrame(() => {
      pendingFrame = null;
      showTurn(view, turn);
    });
  }
  if (finishReason === "length") throw new Problem(cutNote(turn, tokens));
  if (!isAnswered(turn)) throw new Problem("The model gave no answer. Send it again, or reword it.");
  const speed = (1000 * tokens) / (performance.now() - sent);
  return `${count(tokens)} tokens · ${count(speed)} a second · first after ${count(firstOutput - sent)} ms`;
}

function finish(turn, note, failed = false) {
  if (turn.note) return; // a reload has ended it already
  Object.assign(turn, { note, failed });
  if (isAnswered(turn)) return;
  byId("prompt").value = [turn.question, byId("prompt").value].filter(Boolean).join("\n");
  setAttached([...turn.images, ...attached]);
}

async function send(question, images) {
  if (turns.length && !isAnswered(turns.at(-1))) {
    turns.pop();
    log.lastElementChild.remove();
  }
  const turn = { question, images, reasoning: "", answer: "", note: "", failed: false };
  turns.push(turn);
  const view = log.appendChild(turnView(turn));
  view.scrollIntoView({ block: "nearest" });
  scrollToEnd();
  setCleared([]);
  setRunning(new AbortController());
  try {
    finish(turn, await streamReply(turn, view));
  } catch (error) {
    if (running.signal.aborted) finish(turn, "Stopped.");
    else finish(turn, error instanceof Problem ? error.message : "The reply could not be read. Send it again.", true);
  }
  showTurn(view, turn);
  setRunning(null);
  save();
}

function isStored(state) {
  try {
    sessionStorage.setItem(root, JSON.stringify(state));
    return true;
  } catch {
    return false;
  }
}

function withoutImages(turn) {
  if (!turn.images.length) return turn;
  return { ...turn, images: [], note: `${turn.note} · its images were too large to keep through a reload` };
}

// Storage holds a few megabytes, and a browser may refuse it. The chat then lasts until the next reload.
function save() {
  const draft = byId("prompt").value;
  if (!isStored({ turns, draft, attached })) isStored({ turns: turns.map(withoutImages), draft });
}

function restore() {
  try {
    const saved = JSON.parse(sessionStorage.getItem(root));
    turns = saved.turns.map((turn) => ({ images: [], ...turn })); // An earlier release saved none.
    byId("prompt").value = saved.draft;
    setAttached(saved.attached ?? []);
  } catch {}
  showAll();
}

// Send and Stop take turns in one place, so the second click of a double click must not count.
const isRepeat = (click) => click.detail > 1;

byId("composer").onsubmit = async (event) => {
  event.preventDefault();
  await attaching;
  const question = byId("prompt").value.replace(/^\s*\n/, "").trimEnd(); // the first line keeps its indent
  const images = attached;
  if (!(question || images.length) || running) return;
  byId("prompt").value = "";
  setAttached([]);
  showText("attach-note", "");
  send(question, images);
};
byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("send").onclick = (click) => {
  if (isRepeat(click)) click.preventDefault();
};
byId("stop").onclick = (click) => {
  if (!isRepeat(click)) running.abort();
};
byId("clear").onclick = () => {
  if (turns.length) setCleared(turns);
  turns = [];
  showAll();
  byId("prompt").focus();
};
byId("undo").onclick = () => {
  turns = cleared;
  setCleared([]);
  showAll();
  byId("prompt").focus();
};
addEventListener("pagehide", () => {
  if (running) finish(turns.at(-1), "Stopped by leaving the page.");
  save();
});
restore();
