#!/bin/sh
# Chooses the cache and the user, then becomes the command. Only root can write to a cache that vLLM's image filled.
set -eu
mounted=/root/.cache/huggingface
user=10001:10001

if [ -z "${HF_HOME:-}" ] && [ -d $mounted ]; then
    export HF_HOME=$mounted TRITON_CACHE_DIR="${TRITON_CACHE_DIR:-$mounted/assets/spillgate/triton}"
    user=$(stat --format %u:%g $mounted)
    [ -z "$(find $mounted -maxdepth 4 -type d ! -uid "${user%:*}" -print -quit)" ] || user=0:0
elif [ -z "${HF_HOME:-}" ] && ! grep -qE ' /cache(/huggingface)? ' /proc/self/mountinfo; then
    echo "spillgate: /cache is not a volume, so the next container will download and compile again." >&2
fi
export HF_HOME="${HF_HOME:-/cache/huggingface}" TRITON_CACHE_DIR="${TRITON_CACHE_DIR:-/cache/triton}"

if [ "$(id -u)" = 0 ] && [ "${user%:*}" != 0 ]; then
    exec setpriv --reuid "${user%:*}" --regid "${user#*:}" --clear-groups --no-new-privs "$@"
fi
exec "$@"
