// The token's field. Enter checks the token on a route that needs it and costs nothing.

function showTokenNote(text, failed = false) {
  byId("token-note").textContent = text;
  byId("token-note").classList.toggle("refused", failed);
}

byId("sign-in").onsubmit = async (event) => {
  event.preventDefault();
  try {
    await call("v1/models");
  } catch (error) {
    showTokenNote(error.message, true);
    return;
  }
  showTokenNote("The token is right.");
  byId("prompt").focus();
};
byId("token").oninput = () => showTokenNote("");
