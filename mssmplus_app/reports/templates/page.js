// A click on a heading sorts by that column, and the next one reverses the order. Missing values stay last.
for (const heading of document.querySelectorAll("th:has(button)")) {
  heading.onclick = () => {
    const body = heading.closest("table").tBodies[0], sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentNode.children) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const collator = new Intl.Collator("en", { numeric: true });
    const rows = [...body.rows].map(row => {
      const text = row.cells[heading.cellIndex].textContent;
      return { row, text, value: parseFloat(text.replace(/,(?=\d)/g, "")), missing: text === "–" };
    });
    const numeric = rows.every(each => each.missing || !isNaN(each.value));
    rows.sort((a, b) => a.missing - b.missing || sign * (numeric ? a.value - b.value : collator.compare(a.text, b.text)));
    body.append(...rows.map(each => each.row));
  };
}

for (const button of document.querySelectorAll("button.save")) {
  const picture = button.closest("details, figure").querySelector("img");
  button.onclick = () => Object.assign(document.createElement("a"), { href: picture.src, download: button.dataset.name }).click();
}

// Every printed sheet says what it is about and when it was printed, and only long tables stay folded.
const margins = document.head.appendChild(document.createElement("style"));
function labelSheets() {
  const box = (place, text) => `@${place} { content: "${CSS.escape(text)}"; font: 9pt sans-serif; }`;
  const today = new Date().toLocaleDateString("sv");  // year, month, day
  margins.textContent = `@page { ${box("top-left", document.title)} ${box("top-right", `Printed ${today}`)} }`;
}
labelSheets();
addEventListener("beforeprint", () => {
  labelSheets();
  for (const each of document.querySelectorAll("details:not(:has(.long))")) each.open = true;
});
