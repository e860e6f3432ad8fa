// Draws the turns, each {question, images, reasoning, answer, note, failed}, and keeps the latest in view.

const log = byId("messages");
let isFollowing = true; // until the reader scrolls up, and again once they are back at the end
let lastScrollTop = 0;

const isAtEnd = () => log.scrollHeight - log.scrollTop - log.clientHeight < 8;

function noteScrolling() {
  if (isAtEnd()) isFollowing = true;
  else if (log.scrollTop < lastScrollTop) isFollowing = false;
  lastScrollTop = log.scrollTop;
}

function scrollToEnd() {
  log.scrollTop = log.scrollHeight;
  noteScrolling();
}

function follow() {
  if (isFollowing) scrollToEnd();
}

log.onscroll = noteScrolling;
log.addEventListener("toggle", () => (isFollowing = isAtEnd()), { capture: true }); // a thought is opened to be read
new ResizeObserver(follow).observe(log);

// The clipboard's API exists only on HTTPS and localhost, and a worker is often reached otherwise.
async function copyText(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  document.oncopy = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  const isCopied = document.execCommand("copy");
  document.oncopy = null;
  if (!isCopied) throw new Error("the browser refused");
}

function turnView(turn) {
  const view = byId("turn").content.firstElementChild.cloneNode(true);
  view.querySelector(".user").textContent = turn.question;
  view.querySelector(".images").append(...turn.images.map(imageView));
  const copy = view.querySelector(".copy");
  copy.onclick = async () => {
    copy.textContent = await copyText(turn.answer).then(() => "Copied", () => "Not copied");
    setTimeout(() => (copy.textContent = "Copy"), 2000);
  };
  drawTurn(view, turn);
  return view;
}

function drawTurn(view, turn) {
  const part = (name) => view.querySelector(name);
  const hasEnded = Boolean(turn.note);
  const hasAnswer = Boolean(turn.answer.trim());
  const hasReasoning = Boolean(turn.reasoning.trim());
  const isBackInBox = hasEnded && !hasAnswer && !hasReasoning;
  part(".images").hidden = isBackInBox;
  part(".user").hidden = isBackInBox || !turn.question;
  part(".thinking").hidden = !hasReasoning;
  showMarkdown(part(".thinking .markdown"), turn.reasoning);
  part(".assistant").hidden = hasEnded && !hasAnswer;
  showMarkdown(part(".assistant"), turn.answer);
  part(".copy").hidden = !(hasEnded && hasAnswer);
  part(".note").textContent = turn.note;
  part(".note").classList.toggle("error", turn.failed);
}

function showTurn(view, turn) {
  noteScrolling(); // its event may not have come yet
  drawTurn(view, turn);
  follow();
}
