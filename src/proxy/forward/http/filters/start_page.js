const search = document.getElementById("search");
const items = [...document.querySelectorAll("li")];

search.addEventListener("input", () => {
  const words = search.value.toLowerCase().split(/\s+/);
  for (const item of items) {
    const text = [...item.querySelectorAll("h2, p, code")].map((part) => part.textContent).join(" ").toLowerCase();
    item.hidden = !words.every((word) => text.includes(word));
  }
  document.getElementById("empty").hidden = items.some((item) => !item.hidden);
});

search.addEventListener("keydown", (event) => {
  if (event.key === "Enter") document.querySelector("li:not([hidden]) :is(a, button)")?.click();
});

// Browsers offer navigator.clipboard only over HTTPS.
for (const button of document.querySelectorAll("button")) {
  button.addEventListener("click", () => {
    getSelection().selectAllChildren(button.previousElementSibling);
    if (document.execCommand("copy")) button.textContent = "Copied";
  });
}
