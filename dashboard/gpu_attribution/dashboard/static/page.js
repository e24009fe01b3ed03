// Every page works without this; it only adds conveniences.

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Browsers offer the clipboard only over HTTPS and on localhost.
  const field = Object.assign(document.createElement("textarea"), { value: text, className: "unseen" });
  document.activeElement.after(field);
  field.select();
  const done = document.execCommand("copy");
  field.remove();
  if (!done) throw new Error("not copied");
}

for (const button of document.querySelectorAll("[data-copy]")) {
  const label = button.textContent;
  button.hidden = false;
  button.addEventListener("click", async () => {
    const result = await copy(button.dataset.copy).then(() => "Copied", () => "Not copied");
    button.textContent = document.getElementById("announcer").textContent = result;
    button.focus();
    setTimeout(() => (button.textContent = label), 1500);
  });
}

for (const form of document.querySelectorAll("[data-omit-blanks]")) {
  form.addEventListener("formdata", ({ formData }) => {
    for (const [name, value] of [...formData]) if (!value) formData.delete(name);
  });
}

if (matchMedia("(max-width: 720px)").matches) {
  for (const details of document.querySelectorAll("[data-closed-when-narrow]")) details.open = false;
}
