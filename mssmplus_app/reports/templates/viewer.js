// The interactive brain. It is drawn into a plain canvas, since many remote desktops have no WebGL, and since the
// drawing also tells which vertex lies under each pixel. It starts when it scrolls into view.
new IntersectionObserver((entries, observer) => {
  if (!entries.some(entry => entry.isIntersecting)) return;
  observer.disconnect();
  startViewer(JSON.parse(document.getElementById("scene").textContent));
}, { rootMargin: "400px" }).observe(document.getElementById("brain"));

const unpack = (text, Kind) => new Kind(Uint8Array.from(atob(text), letter => letter.charCodeAt(0)).buffer);
const NO_VALUE = 255;

// Three numbers a vertex: how far right, down and near it is, as seen from a longitude and a latitude in degrees.
function project(points, { longitude, latitude, centre }, scale, width, height) {
  const [sinA, cosA, sinB, cosB] = [longitude, latitude].flatMap(angle => [Math.sin, Math.cos].map(f => f(angle * Math.PI / 180)));
  const screen = new Float32Array(points.length);
  for (let i = 0; i < points.length; i += 3) {
    const x = points[i] - centre[0], y = points[i + 1] - centre[1], z = points[i + 2] - centre[2], outward = x * cosA + y * sinA;
    screen[i] = width / 2 + scale * (y * cosA - x * sinA);
    screen[i + 1] = height / 2 - scale * (z * cosB - outward * sinB);
    screen[i + 2] = scale * (outward * cosB + z * sinB);
  }
  return screen;
}

// How brightly each vertex is lit from a little above the eye.
function lighting(screen, faces) {
  const normals = new Float32Array(screen.length);
  for (let face = 0; face < faces.length; face += 3) {
    const a = 3 * faces[face], b = 3 * faces[face + 1], c = 3 * faces[face + 2];
    for (let axis = 0; axis < 3; axis++) {
      const i = (axis + 1) % 3, j = (axis + 2) % 3;
      const part = (screen[c + i] - screen[a + i]) * (screen[b + j] - screen[a + j]) - (screen[c + j] - screen[a + j]) * (screen[b + i] - screen[a + i]);
      normals[a + axis] += part; normals[b + axis] += part; normals[c + axis] += part;
    }
  }
  return new Float32Array(screen.length / 3).map((_, vertex) => {
    const x = normals[3 * vertex], y = normals[3 * vertex + 1], z = normals[3 * vertex + 2];
    return 0.42 + 0.58 * Math.max(0, (0.94 * z - 0.34 * y) / Math.sqrt(x * x + y * y + z * z));
  });
}

// Paint the nearest face of each pixel, and note its nearest vertex in `under`, counted from `first`.
function rasterise(screen, faces, colours, first, { data, width, height }, depths, under) {
  const light = lighting(screen, faces);
  for (let face = 0; face < faces.length; face += 3) {
    const a = faces[face], b = faces[face + 1], c = faces[face + 2];
    const ax = screen[3 * a], ay = screen[3 * a + 1], bx = screen[3 * b], by = screen[3 * b + 1], cx = screen[3 * c], cy = screen[3 * c + 1];
    const area = (bx - ax) * (cy - ay) - (cx - ax) * (by - ay);
    if (area >= 0) continue;  // the face is turned away
    const left = Math.max(Math.ceil(Math.min(ax, bx, cx)), 0), right = Math.min(Math.max(ax, bx, cx), width - 1);
    const top = Math.max(Math.ceil(Math.min(ay, by, cy)), 0), bottom = Math.min(Math.max(ay, by, cy), height - 1);
    for (let y = top; y <= bottom; y++) for (let x = left; x <= right; x++) {
      const u = ((bx - x) * (cy - y) - (cx - x) * (by - y)) / area, v = ((cx - x) * (ay - y) - (ax - x) * (cy - y)) / area, w = 1 - u - v;
      const depth = u * screen[3 * a + 2] + v * screen[3 * b + 2] + w * screen[3 * c + 2], pixel = y * width + x;
      if (Math.min(u, v, w) < -1e-6 || depth <= depths[pixel]) continue;
      const shade = u * light[a] + v * light[b] + w * light[c];
      for (let k = 0; k < 3; k++) data[4 * pixel + k] = shade * (u * colours[3 * a + k] + v * colours[3 * b + k] + w * colours[3 * c + k]);
      data[4 * pixel + 3] = 255;
      depths[pixel] = depth;
      under[pixel] = first + (u >= v && u >= w ? a : v >= w ? b : c);
    }
  }
}

function startViewer(scene) {
  const [canvas, choice, surface, threshold, reading] = ["brain", "map", "surface", "threshold", "reading"].map(id => document.getElementById(id));
  const sides = scene.sides.map(side => ({
    ...side, faces: unpack(side.faces, Uint16Array), regions: unpack(side.regions, Int16Array), grays: unpack(side.grays, Uint8Array),
    surfaces: side.surfaces.map(points => unpack(points, Int16Array)),
  }));
  const maps = scene.maps.map(map => ({ ...map, palette: unpack(map.palette, Uint8Array), levels: map.levels.map(each => unpack(each, Uint8Array)) }));
  const perSide = sides[0].regions.length, presets = [...document.querySelectorAll("[data-view]")];
  const valueOf = (map, level) => map.low + (map.high - map.low) * level / (NO_VALUE - 1);
  let camera, under, isDue = false;

  function coloursOf(map, side) {
    const colours = new Uint8Array(3 * perSide), least = threshold.value * map.high;
    map.levels[side].forEach((level, vertex) => {
      const isShown = level !== NO_VALUE && Math.abs(valueOf(map, level)) >= least;
      for (let k = 0; k < 3; k++) colours[3 * vertex + k] = isShown ? map.palette[3 * level + k] : sides[side].grays[vertex];
    });
    return colours;
  }

  function draw() {
    const map = maps[choice.selectedIndex], sharpness = Math.min(devicePixelRatio, 1.5);
    const image = new ImageData(canvas.width = canvas.clientWidth * sharpness, canvas.height = canvas.clientHeight * sharpness);
    const depths = new Float32Array(image.width * image.height).fill(-Infinity), scale = camera.zoom * image.height / scene.length;
    under = new Int32Array(depths.length).fill(-1);
    for (const side of camera.sides) {
      const screen = project(sides[side].surfaces[surface.selectedIndex], camera, scale, image.width, image.height);
      rasterise(screen, sides[side].faces, coloursOf(map, side), side * perSide, image, depths, under);
    }
    canvas.getContext("2d").putImageData(image, 0, 0);
    const [label, low, bar, high] = document.getElementById("scale").children;
    [label.textContent, bar.style.background, [low.textContent, high.textContent]] = [`${map.label}: `, map.gradient, map.ends];
    threshold.nextElementSibling.value = +(threshold.value * map.high).toPrecision(2);
    isDue = canvas.ariaBusy = false;
  }

  function redraw() {
    if (!isDue && canvas.clientWidth) requestAnimationFrame(draw);
    isDue = canvas.ariaBusy = canvas.clientWidth > 0;
  }

  function look(preset) {
    camera = { ...JSON.parse(preset.dataset.view), centre: [0, 0, 0] };
    for (const each of presets) each.ariaPressed = each === preset;
    redraw();
  }

  function move(right, down, zoom = 1) {
    camera.longitude -= right;
    camera.latitude = Math.max(-90, Math.min(90, camera.latitude + down));
    camera.zoom = Math.max(0.5, Math.min(8, camera.zoom * zoom));
    for (const each of presets) each.ariaPressed = false;
    redraw();
  }

  function pointedAt(event) {
    const ratio = canvas.width / canvas.clientWidth;
    const found = under?.[Math.floor(event.offsetY * ratio) * canvas.width + Math.floor(event.offsetX * ratio)] ?? -1;
    return found < 0 ? null : { side: Math.floor(found / perSide), vertex: found % perSide };
  }

  function describe({ side, vertex }) {
    const map = maps[choice.selectedIndex], level = map.levels[side][vertex], { name, regions, regionNames } = sides[side];
    const value = level === NO_VALUE ? "no value" : `${map.label} = ${+valueOf(map, level).toPrecision(2)}`;
    return `${name} ${regionNames[regions[vertex]] ?? "medial wall"}, vertex ${vertex}: ${value}`;
  }

  canvas.onpointermove = canvas.onpointerdown = event => {
    if (event.buttons && event.type === "pointermove") return move(event.movementX / 2, event.movementY / 2);
    const place = pointedAt(event);
    reading.textContent = place ? describe(place) : "";
  };
  canvas.ondblclick = event => {
    const place = pointedAt(event);
    if (place) camera.centre = sides[place.side].surfaces[surface.selectedIndex].subarray(3 * place.vertex, 3 * place.vertex + 3);
    move(0, 0, 1.5);
  };
  canvas.onwheel = event => {
    if (!event.ctrlKey) return;  // the wheel alone scrolls the page
    event.preventDefault();
    move(0, 0, 1.1 ** -Math.sign(event.deltaY));
  };
  canvas.onkeydown = event => {
    const turn = { ArrowLeft: [-10, 0], ArrowRight: [10, 0], ArrowUp: [0, -10], ArrowDown: [0, 10] }[event.key];
    if (!turn) return;
    event.preventDefault();
    move(...turn);
  };
  for (const preset of presets) preset.onclick = () => look(preset);
  for (const button of document.querySelectorAll("[data-zoom]")) button.onclick = () => move(0, 0, +button.dataset.zoom);
  choice.onchange = () => { threshold.value = 0; reading.textContent = ""; redraw(); };
  surface.onchange = threshold.oninput = onresize = redraw;
  look(presets[0]);
}
