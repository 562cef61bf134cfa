// What a person's page and the index share: slices that enlarge, and where a scan stands in its cohort.
for (const frame of document.querySelectorAll(".slices .frame")) {
  frame.onpointermove = event => {
    const box = frame.getBoundingClientRect();
    frame.firstElementChild.style.transformOrigin = `${event.clientX - box.left}px ${event.clientY - box.top}px`;
  };
  frame.onclick = event => {
    frame.onpointermove(event);
    frame.classList.toggle("zoomed");
  };
}

function histogram(values, own) {
  const bins = 30, low = Math.min(...values), span = Math.max(...values) - low;
  const place = value => (span ? (value - low) / span : 0.5) * (bins - 1), counts = Array(bins).fill(0);
  for (const value of values) counts[Math.round(place(value))]++;
  const bars = counts.map((count, bin) => `M${bin} 1v-${Math.sqrt(count / Math.max(...counts))}`).join("");
  return `<svg class="histogram" viewBox="-1 0 ${bins + 1} 1" preserveAspectRatio="none" aria-hidden="true">
    <path d="${bars}"/><path class="own" d="M${place(own)} 0v1"/></svg>`;
}

// Fill the last column of a table of quality figures, and the sentence above it.
function showStanding(holder, scan) {
  const narrow = scan.groups.includes(scan.peers);
  const peers = COHORT.scans.filter(other => !narrow || other.groups.includes(scan.peers));
  const rank = `This scan is number ${COHORT.scans.indexOf(scan) + 1} of ${COHORT.scans.length}, counted from the worst.`;
  holder.querySelector(".standing").textContent = scan.peers
    ? `${rank} It is compared with ${narrow ? `${peers.length} scans from ${scan.peers}` : "all of them"}.`
    : `A scan is compared with its cohort once there are ${COHORT.least} scans.`;
  for (const row of holder.querySelectorAll("tr[data-figure]")) {
    const column = COHORT.figures.indexOf(row.dataset.figure), cell = row.lastElementChild;
    const own = scan.values[column], spread = scan.spreads[column] ?? null;
    cell.classList.toggle("marked", Math.abs(spread) > COHORT.limit);
    cell.textContent = "";
    if (spread === null) continue;
    const values = peers.map(other => other.values[column]).filter(value => value !== null);
    const passed = values.filter(value => (spread > 0 ? value < own : value > own)).length;
    const words = `${spread > 0 ? "higher" : "lower"} than ${Math.floor(100 * passed / (values.length - 1))}%`;
    cell.innerHTML = histogram(values, own) + (spread ? `${words} (${Math.abs(spread)} SD)` : "usual");
  }
}
