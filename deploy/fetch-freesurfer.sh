#!/usr/bin/env bash
# Unpack FreeSurfer's archive into the folder $1 while it downloads, so that its 9.5 GB are never stored.
# Further arguments are the patterns of what to unpack; without them, all is unpacked but freesurfer-exclude.txt.
# FREESURFER_URL is the archive. If FREESURFER_SHA256 is set, an archive with another checksum is an error.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

mkfifo "$scratch/archive"
sha256sum <"$scratch/archive" >"$scratch/checksum" &
# After a broken connection wget goes on where it stopped, even when it writes to a pipe.
wget --no-verbose --tries=30 --timeout=60 --waitretry=30 --retry-connrefused --retry-on-host-error \
  --retry-on-http-error=429,500,502,503,504 --output-document=- "$FREESURFER_URL" |
  tee "$scratch/archive" |
  tar -xz --no-same-owner --directory="$1" --exclude-from="$(dirname "$0")/freesurfer-exclude.txt" \
    --wildcards --no-anchored "${@:2}"
wait $!

read -r checksum _ <"$scratch/checksum"
echo "The archive's SHA-256 is $checksum."
expected=${FREESURFER_SHA256:-$checksum}
if [[ ${expected,,} != "$checksum" ]]; then
  echo "FREESURFER_SHA256 is $expected, so the download is damaged or is another archive." >&2
  exit 1
fi
chmod -R a+rX "$1/freesurfer"
