name: Image

on:
  push:
    branches: [main]
  pull_request:
    paths: [Dockerfile, .dockerignore, pyproject.toml, deploy/**, .github/workflows/image.yml]
  workflow_call:
    inputs:
      target:
        type: string
        required: true
      torch:
        type: string
        required: true
      suffix:
        description: Ends the published tag
        type: string
        required: true

jobs:
  image:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      # A runner promises 14 GB. The archive is never stored, and neither FreeSurfer nor CUDA is ever copied.
      - name: Make room for FreeSurfer or CUDA
        if: inputs.target == 'full' || startsWith(inputs.torch, 'cu')
        run: |
          sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift /opt/hostedtoolcache
          docker image prune --all --force
      - name: Build
        env:
          TARGET: ${{ inputs.target || 'slim' }}
          TORCH: ${{ inputs.torch || 'cpu' }}
          FREESURFER_SHA256: ${{ vars.FREESURFER_SHA256 }}
        run: |
          docker build --target "$TARGET" --build-arg TORCH --build-arg FREESURFER_SHA256 --tag mssmplus .
          docker builder prune --all --force
          df -h /var/lib/docker
      - name: Run both levels as a stranger, offline, on a read-only root
        run: |
          mkdir -m 777 "$RUNNER_TEMP/data"
          docker run --rm --user 54321:54321 --read-only --tmpfs /tmp --network none --entrypoint /smoke.sh \
            -v "$PWD/deploy/smoke.sh:/smoke.sh:ro" -v "$RUNNER_TEMP/data:/data" mssmplus /data
          docker run --rm mssmplus --version
      - name: Publish
        if: github.ref_type == 'tag'
        env:
          TOKEN: ${{ github.token }}
          SUFFIX: ${{ inputs.suffix }}
        run: |
          name=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}$SUFFIX
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker tag mssmplus "$name"
          docker push "$name"
