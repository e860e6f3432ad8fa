// Images that wait beside the message box: pasted, dropped or chosen. Each is a data URL.

const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// Every turn uploads the images again, so a larger file is redrawn with at most this side.
const MAX_FILE_BYTES = 2 ** 21;
const MAX_SIDE = 2560;

let attached = [];
let attaching = Promise.resolve(); // settles once every file so far has been read

function imageView(url) {
  return Object.assign(element("img"), { src: url, alt: "Attached image" });
}

function setAttached(urls) {
  attached = urls;
  const views = urls.map((url, index) => {
    const remove = Object.assign(element("button", "×"), { type: "button", ariaLabel: `Remove image ${index + 1}` });
    remove.onclick = () => {
      setAttached(attached.toSpliced(index, 1));
      byId("prompt").focus();
    };
    const view = element("span");
    view.append(imageView(url), remove);
    return view;
  });
  byId("attached").replaceChildren(...views);
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

function redrawn(image) {
  const scale = Math.min(1, MAX_SIDE / Math.max(image.width, image.height));
  const [width, height] = [image.width, image.height].map((side) => Math.ceil(side * scale));
  const context = Object.assign(element("canvas"), { width, height }).getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(image, 0, 0, width, height);
  return context.canvas.toDataURL("image/jpeg", 0.92);
}

async function attach(file) {
  try {
    if (file.type && !file.type.startsWith("image/")) throw new Error("a film or an archive may be gigabytes");
    const image = imageView(await asDataUrl(file));
    await image.decode();
    const isFit = SENT_AS_THEY_ARE.includes(file.type) && file.size <= MAX_FILE_BYTES;
    setAttached([...attached, isFit ? image.src : redrawn(image)]);
  } catch {
    showText("attach-note", `${file.name} is not an image that this browser can read.`);
  }
}

function attachAll(files) {
  const canSee = !byId("attach").hidden;
  showText("attach-note", canSee ? "" : "This model reads only text.");
  if (!canSee) return;
  for (const file of files) attaching = attaching.then(() => attach(file));
  byId("prompt").focus();
}

byId("attach").onclick = () => byId("files").click();
byId("files").onchange = () => {
  attachAll([...byId("files").files]);
  byId("files").value = ""; // so that the same file can be chosen again
};
byId("prompt").onpaste = (event) => {
  const { files, types } = event.clipboardData;
  const isFromDocument = types.includes("text/plain") && types.includes("text/html"); // Office adds a picture of it
  if (!files.length || isFromDocument) return;
  event.preventDefault();
  attachAll([...files]);
};
// On the whole page, or a file that missed the box would replace the page.
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attachAll([...event.dataTransfer.files]);
};
