// The chat box. The conversation lives in this tab only.

// The API's default temperature of 1 makes small models ramble.
const SETTINGS = { temperature: 0.3, max_tokens: 1024, stream: true, stream_options: { include_usage: true } };

let conversation = [];
let running = null; // the AbortController of the reply in progress

function say(className, text) {
  const paragraph = byId("messages").appendChild(element("p", text, className));
  paragraph.scrollIntoView({ block: "nearest" });
  return paragraph;
}

function extend(paragraph, text) {
  const log = byId("messages");
  const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  paragraph.append(text);
  if (following) log.scrollTop = log.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = byId("clear").disabled = Boolean(controller);
  byId("stop").hidden = !controller;
}

async function streamReply(messages, paragraph) {
  const body = JSON.stringify({ messages, ...SETTINGS });
  const sent = performance.now();
  let first, tokens;
  const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
  for await (const chunk of events(response)) {
    if (chunk.error) throw new Error(chunk.error.message);
    const text = chunk.choices[0]?.delta.content;
    if (text) {
      first ??= performance.now();
      extend(paragraph, text);
    }
    tokens = chunk.usage?.completion_tokens ?? tokens;
  }
  const speed = (1000 * tokens) / (performance.now() - sent);
  const wait = first ? ` · first after ${count(first - sent)} ms` : "";
  return `${count(tokens)} tokens · ${count(speed)} a second${wait}`;
}

async function send(content) {
  const messages = [...conversation, { role: "user", content }];
  say("user", content);
  const reply = say("assistant", "");
  setRunning(new AbortController());
  try {
    say("note", await streamReply(messages, reply));
  } catch (error) {
    if (running.signal.aborted) say("note", "Stopped.");
    else say("error", error.message);
  }
  if (reply.textContent) {
    conversation = [...messages, { role: "assistant", content: reply.textContent }];
  } else {
    reply.remove();
    byId("prompt").value ||= content; // ready to be sent again
  }
  setRunning(null);
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const content = byId("prompt").value.trim();
  if (!content || running) return;
  byId("prompt").value = "";
  send(content);
};
byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("stop").onclick = () => running.abort();
byId("clear").onclick = () => {
  conversation = [];
  byId("messages").replaceChildren();
};
