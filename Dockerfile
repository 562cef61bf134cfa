# docker build -t mssmplus .                        with FreeSurfer, for scans without a reconstruction
# docker build -t mssmplus:slim --target slim .     with FreeSurfer's templates only
#
# Each image is built on top of its largest part, so that the part is on the building machine's disk only once.
ARG BASE=python:3.11-slim-bookworm
ARG FREESURFER_URL=https://surfer.nmr.mgh.harvard.edu/pub/dist/freesurfer/7.4.1/freesurfer-linux-ubuntu22_amd64-7.4.1.tar.gz

FROM ${BASE} AS base
LABEL org.opencontainers.image.title="MSSM+" \
      org.opencontainers.image.licenses="Apache-2.0 AND LicenseRef-FreeSurfer"
ENV PATH=/opt/mssmplus/bin:/usr/local/bin:/usr/bin:/bin \
    FREESURFER_HOME=/opt/freesurfer \
    LANG=C.UTF-8
COPY docs/freesurfer-notice.txt /opt/freesurfer/NOTICE.txt
ENTRYPOINT ["/opt/mssmplus/bin/mssmplus"]

FROM base AS downloader
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates wget && rm -rf /var/lib/apt/lists/*
COPY deploy/fetch-freesurfer.sh deploy/freesurfer-exclude.txt /src/

FROM downloader AS templates
ARG FREESURFER_URL
ARG FREESURFER_SHA256
RUN /src/fetch-freesurfer.sh /opt 'freesurfer/subjects/fsaverage*'

FROM base AS installed
# cpu, or a CUDA variant that PyTorch offers for the locked version, such as cu130.
ARG TORCH=cpu
# For builds from a folder of wheels.
ARG PIP_NO_INDEX=0
ARG PIP_FIND_LINKS
ARG PIP_NO_CACHE_DIR=1
ARG PIP_DISABLE_PIP_VERSION_CHECK=1
COPY deploy/requirements.txt /src/
RUN sed -i "/^torch==/s/$/+${TORCH}/" /src/requirements.txt \
    && python3 -m venv /opt/mssmplus \
    && /opt/mssmplus/bin/pip install --extra-index-url "https://download.pytorch.org/whl/${TORCH}" -r /src/requirements.txt
COPY pyproject.toml README.md LICENSE deploy/precompile.py /src/
COPY mssmplus_app /src/mssmplus_app
RUN /opt/mssmplus/bin/pip install --no-deps /src \
    && /opt/mssmplus/bin/pip check \
    && rm -r /src/mssmplus_app \
    && /opt/mssmplus/bin/python /src/precompile.py \
    && chmod -R a+rX /opt/mssmplus/share/mssmplus

FROM installed AS slim
COPY --from=templates /opt/freesurfer/subjects /opt/freesurfer/subjects

FROM downloader AS full
RUN apt-get update \
    && apt-get install -y --no-install-recommends bc binutils file libgfortran5 libgl1 libglu1-mesa libgomp1 \
        libquadmath0 libx11-6 libxext6 libxmu6 libxt6 perl procps tcsh time \
    && rm -rf /var/lib/apt/lists/*
ARG FREESURFER_URL
ARG FREESURFER_SHA256
RUN /src/fetch-freesurfer.sh /opt
COPY --from=installed /opt/mssmplus /opt/mssmplus
# What SetUpFreeSurfer.sh would set, as far as recon-all reads it.
ENV PATH=/opt/mssmplus/bin:/usr/local/bin:/usr/bin:/bin:/opt/freesurfer/bin:/opt/freesurfer/mni/bin \
    FREESURFER=/opt/freesurfer \
    SUBJECTS_DIR=/opt/freesurfer/subjects \
    MNI_DIR=/opt/freesurfer/mni \
    MINC_BIN_DIR=/opt/freesurfer/mni/bin \
    MINC_LIB_DIR=/opt/freesurfer/mni/lib \
    MNI_DATAPATH=/opt/freesurfer/mni/data \
    MNI_PERL5LIB=/opt/freesurfer/mni/share/perl5 \
    PERL5LIB=/opt/freesurfer/mni/share/perl5 \
    FIX_VERTEX_AREA="" \
    FS_OVERRIDE=0 \
    FSF_OUTPUT_FORMAT=nii.gz \
    OS=Linux
