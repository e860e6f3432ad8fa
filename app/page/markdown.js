// Draws a model's Markdown. Only markdown-it's output is ever markup.

// Without `html`, a model's tags stay text. Without images, a reply can make the browser fetch nothing.
// The other three rules would swallow text: the backslash of `me\.ssh`, `&lt;`, and the line `[1]: Wikipedia`.
const markdown = markdownit({ html: false, breaks: true }).disable(["image", "escape", "entity", "reference"]);

// Models write arithmetic and code outside backticks too, so fewer stars and underscores mean emphasis.
markdown.inline.State = class extends markdown.inline.State {
  scanDelims(start, canSplitWord) {
    const run = super.scanDelims(start, canSplitWord);
    const marks = this.src.slice(start, start + run.length);
    const before = this.src[start - 1] ?? " ";
    const after = this.src[start + run.length] ?? " ";
    const isName = marks.startsWith("__"); // __init__
    const isWildcard = marks === "*" && (before === "/" || after === "/"); // src/*/tests/*.py
    if (isName || isWildcard) return { ...run, can_open: false, can_close: false };
    // 5*4*3 and x**2. Chinese and Japanese put no space before emphasis, so the neighbours must be ASCII.
    const isOperator = marks.startsWith("*") && /[\w)\].]/.test(before) && /[!-~]/.test(after);
    return isOperator ? { ...run, can_open: false } : run;
  }
};

// A reply such as `1969.` or `-` is a list to Markdown, with nothing in it. Show such a block as it was written.
markdown.core.ruler.after("block", "empty_blocks", (state) => {
  const lines = state.src.split("\n");
  const shown = [];
  let block = [];
  for (const token of state.tokens) {
    block.push(token);
    if (token.level > 0 || token.nesting > 0) continue;
    const isEmpty = block.length > 1 && !block.some((part) => part.content.trim());
    if (isEmpty) block = paragraph(state, lines.slice(...block[0].map).join("\n").trim());
    for (const part of block) shown.push(part);
    block = [];
  }
  state.tokens = shown;
});

function paragraph(state, content) {
  const text = Object.assign(new state.Token("inline", "", 0), { content, children: [] });
  return [new state.Token("paragraph_open", "p", 1), text, new state.Token("paragraph_close", "p", -1)];
}

markdown.core.ruler.push("attributes", ({ tokens }) => {
  for (const token of tokens.flatMap((block) => [block, ...(block.children ?? [])])) {
    if (token.type === "link_open") token.attrs.push(["target", "_blank"], ["rel", "noreferrer"]);
    if (token.type === "blockquote_open" || token.type === "table_open") token.attrSet("dir", "auto");
    if (token.type === "list_item_open" && token.info) token.attrSet("value", token.info); // its own number
    const alignment = token.attrGet("style"); // of a table's cell; the page's policy allows no inline style
    if (alignment) token.attrs = [["class", alignment.replace("text-align:", "")]];
  }
});

const RIGHT_TO_LEFT = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}]/u;

// All of a list's items go one way, that of most of its words, so that each stays beside its marker.
function layOutList(list) {
  const words = list.textContent.match(/[\p{L}\p{M}]+/gu) ?? [];
  const rightToLeft = words.filter((word) => RIGHT_TO_LEFT.test(word)).length;
  list.dir = rightToLeft > 0 && rightToLeft >= words.length / 2 ? "rtl" : "ltr";
  if ([...list.children].some((item) => item.value > 99)) list.classList.add("long-numbers");
}

function showMarkdown(parent, text) {
  const fresh = Object.assign(document.createElement("template"), { innerHTML: markdown.render(text) });
  fresh.content.querySelectorAll("ul, ol").forEach(layOutList);
  const blocks = [...fresh.content.children];
  // Blocks that are complete stay in place, and keep the reader's selection.
  let same = 0;
  while (same < blocks.length && blocks[same].isEqualNode(parent.children[same])) same++;
  for (const stale of [...parent.children].slice(same)) stale.remove();
  parent.append(...blocks.slice(same));
}
