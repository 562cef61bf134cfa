// Step through the scans, mark the bad ones, and save them as a table for --exclude.
const byId = id => document.getElementById(id);
const items = [...byId("scans").children], view = byId("scan"), storeKey = `mssmplus marks ${location.pathname}`;
// A job may have added a scan between the loading of the list and of its figures.
const byName = new Map(COHORT.scans.map(scan => [scan.name, scan])), scans = items.map(item => byName.get(item.textContent));
const storedMarks = () => new Set(JSON.parse(localStorage.getItem(storeKey) ?? "[]"));
const sessionOf = scan => scan.name.slice(scan.person.length + 1);
const picturesOf = scan => PICTURE_ENDINGS.map(ending => [scan.person, sessionOf(scan), "anat", scan.name + ending].filter(Boolean).join("/"));
let current = 0;

function show(position) {
  items[current].ariaCurrent = null;
  current = Math.max(0, Math.min(position, scans.length - 1));
  const scan = scans[current], item = items[current], list = item.parentNode, [link, words] = byId("verdict").children;
  item.ariaCurrent = "true";
  list.scrollTop = item.offsetTop - list.clientHeight / 2;
  history.replaceState(null, "", `#${scan.name}`);
  Object.assign(link, { href: item.firstChild.href, textContent: scan.name });
  byId("verdict").className = scan.failure ? "failed" : scan.outlier || scan.notes.length ? "warning" : "passed";
  const verdict = scan.failure ? "failed quality control" : scan.outlier ? "passed, but is unusual" : "passed quality control";
  words.textContent = [verdict, scan.failure || scan.outlier, ...scan.notes].filter(Boolean).join(". ") + ".";
  picturesOf(scan).forEach((file, layer) => { view.querySelectorAll("img")[layer].src = file; });
  view.querySelectorAll("td.number").forEach((cell, column) => {
    const value = scan.values[column];
    cell.textContent = value === null ? "unknown" : Number.isInteger(value) ? value : value.toFixed(3);
  });
  showStanding(view, scan);
  showMarks();
  for (const file of scans.slice(current + 1, current + 3).flatMap(picturesOf)) new Image().src = file;
}

function showMarks() {
  const marks = storedMarks(), isMarked = marks.has(scans[current].name);
  items.forEach(item => item.classList.toggle("bad", marks.has(item.textContent)));
  view.classList.toggle("bad", isMarked);
  byId("mark").ariaPressed = isMarked;
  byId("save").firstElementChild.textContent = scans.filter(scan => marks.has(scan.name)).length;
}

const actions = {
  previous: () => show(current - 1),
  next: () => show(current + 1),
  outlines: () => view.querySelector("input").click(),
  zoom: () => view.querySelector(".frame").classList.toggle("zoomed"),
  mark() {
    const marks = storedMarks(), name = scans[current].name;
    if (!marks.delete(name)) marks.add(name);
    localStorage.setItem(storeKey, JSON.stringify([...marks]));
    showMarks();
  },
  save() {
    const marks = storedMarks();
    const rows = scans.filter(scan => marks.has(scan.name)).map(scan => `${scan.person}\t${sessionOf(scan) || "n/a"}\tmarked as bad by eye\n`);
    const table = new Blob(["participant_id\tsession_id\treason\n", ...rows.sort()], { type: "text/tab-separated-values" });
    Object.assign(document.createElement("a"), { href: URL.createObjectURL(table), download: "exclude.tsv" }).click();
  },
};
const keys = {
  arrowup: "previous", arrowleft: "previous", k: "previous", arrowdown: "next", arrowright: "next", j: "next",
  x: "mark", o: "outlines", z: "zoom", s: "save",
};
for (const [name, action] of Object.entries(actions)) byId(name).onclick = action;
addEventListener("keydown", event => {
  const action = actions[keys[event.key.toLowerCase()]];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
});
byId("scans").onclick = event => {
  const position = items.indexOf(event.target.closest("li"));
  if (position < 0 || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  show(position);
};
show(scans.findIndex(scan => `#${scan.name}` === decodeURIComponent(location.hash)));
