#!/usr/bin/env bash
# Build the images where no registry and no Docker engine is in reach, and run the demo in the slim one.
# The base is a Debian made here, and a stand-in with the demo's fsaverage5 replaces FreeSurfer's download.
# Run as root, with debootstrap, buildah, apptainer, and the pip and mssmplus-demo of a Python 3.11 on the PATH.
# To save time, ROOTFS may name an earlier result of debootstrap, and KEEP a folder for the wheels and the layers.
set -euo pipefail
source=$(dirname "$(dirname "$(realpath "$0")")")
scratch=$(mktemp -d)
chmod 755 "$scratch" && cd "$scratch"
kept=${KEEP:-$scratch}
storage=(--root "$kept/images" --runroot "$scratch/run")
buildah() { command buildah "${storage[@]}" "$@"; }
trap '[[ -z ${server:-} ]] || kill "$server"; buildah rm --all >/dev/null; rm -rf "$scratch"' EXIT
export BUILDAH_ISOLATION=chroot BUILDAH_FORMAT=docker
stranger=54321 # has no name and no home
port=${PORT:-47411} # of the server for the stand-in archive

make_base() {
  ! buildah inspect --type image localhost/base &>/dev/null || return 0
  [[ ${ROOTFS:-} ]] || debootstrap --variant=minbase --include=python3-venv bookworm "${ROOTFS:=$PWD/rootfs}" >/dev/null
  base=$(buildah from scratch)
  buildah copy --quiet "$base" "$ROOTFS" /
  buildah commit --quiet --rm "$base" localhost/base
}

make_downloads() {
  pip wheel --quiet --wheel-dir "$kept/downloads" --requirement "$source/deploy/requirements.txt" hatchling
  [[ ! -e $kept/downloads/freesurfer.tar.gz ]] || return 0
  mssmplus-demo demo --people 1 >/dev/null
  mkdir -p freesurfer/{bin,subjects/bert}
  mv demo/derivatives/freesurfer/fsaverage5 freesurfer/subjects
  install /bin/true freesurfer/bin/recon-all
  tar -czf "$kept/downloads/freesurfer.tar.gz" ./freesurfer
}

serve_downloads() {
  python3 -m http.server --bind 127.0.0.1 --directory "$kept/downloads" "$port" &>/dev/null &
  server=$!
  read -r checksum _ < <(sha256sum "$kept/downloads/freesurfer.tar.gz")
}

build() {
  buildah build --quiet --layers --pull-never --target "$1" --tag "localhost/mssmplus:$1" -v "$kept/downloads:/mnt:ro" \
    --build-arg BASE=localhost/base --build-arg FREESURFER_URL="http://127.0.0.1:$port/freesurfer.tar.gz" \
    --build-arg FREESURFER_SHA256="$checksum" --build-arg PIP_NO_INDEX=1 --build-arg PIP_FIND_LINKS=/mnt context
}

check_buildah() {
  full=$(buildah from --pull-never localhost/mssmplus:full) slim=$(buildah from --pull-never localhost/mssmplus:slim)
  buildah run "$full" -- sh -ec 'command -v recon-all; command -v tcsh; test ! -e /opt/freesurfer/subjects/bert'
  install -d -o $stranger data
  unshare --net buildah "${storage[@]}" run --user $stranger:$stranger \
    -v "$PWD/data:/data" -v "$source/deploy/smoke.sh:/smoke.sh:ro" "$slim" -- \
    sh -ec 'test -s /opt/freesurfer/NOTICE.txt; test ! -e /opt/freesurfer/bin; unset HOME; /smoke.sh /data'
}

# Unprivileged, as on a cluster. A sandbox is an image unpacked, for machines that cannot mount one.
check_apptainer() {
  install -d -o nobody apptainer/{,data}
  buildah push --quiet localhost/mssmplus:slim docker-archive:apptainer/slim.tar
  cp "$source"/{apptainer.def,deploy/smoke.sh} apptainer && chmod a+r apptainer/* && cd apptainer
  unprivileged() { runuser -u nobody -- env HOME="$PWD" PATH="$PATH" apptainer --quiet "$@"; }
  unprivileged build --mksquashfs-args '-noI -noD -noF' \
    --build-arg BOOTSTRAP=docker-archive --build-arg IMAGE=slim.tar slim.sif "$PWD/apptainer.def"
  unprivileged build --sandbox --notest slim slim.sif
  unprivileged run --containall slim --version
  unprivileged exec --containall --no-home --net --network none --bind data:/data,smoke.sh:/smoke.sh slim \
    env -u HOME /smoke.sh /data
  # A new container starts with an empty /tmp, so its first command has no cache but the image's.
  # shellcheck disable=SC2016
  unprivileged exec --containall --no-home --bind data:/data slim bash -ec '
    cd /data && TIMEFORMAT="%R s, of which %U s computing"
    for turn in first second; do
      echo "The $turn command of a new container:"
      time mssmplus bids "$turn" participant --space fsaverage5 --participant-label 001 2>/dev/null
    done'
}

mkdir context && git -C "$source" archive HEAD | tar -x -C context # both images get the last commit
make_base
make_downloads
serve_downloads
build slim
build full
buildah images
check_buildah
check_apptainer
echo "OK: the demo ran in buildah and in Apptainer."
