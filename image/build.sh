#!/bin/bash
# Lays out under ROOT what stallwatch's image adds to its base. Needs micromamba, gcc with a static libc, and strip.
#
# opt/stallwatch/runtime is a Python of its own that asks only for glibc. It is copied into every wrapped pod,
# so it is kept small, and the Kubernetes client lies beside it.
set -euo pipefail
root=$(realpath -m "${1:?usage: build.sh ROOT}")
here=$(dirname "$(realpath "$0")")
programs=$root/opt/stallwatch runtime=$root/opt/stallwatch/runtime
version=3.12
library=$runtime/lib/python$version python=$runtime/bin/python
[ ! -e "$programs" ] || { echo "build.sh: $programs exists already" >&2; exit 1; }

micromamba create -q -y --always-copy -p "$runtime" -c conda-forge "python=$version" pip
pip=("$python" -I -m pip install -q --no-compile --no-cache-dir --root-user-action ignore)
"${pip[@]}" "$here/..[apprise]"
"${pip[@]}" --target "$programs/client" 'kubernetes>=37'
"$python" -I -m pip uninstall -q -y --root-user-action ignore pip setuptools wheel packaging
rm -f "$library/site-packages/distutils-precedence.pth"
echo /opt/stallwatch/client >"$library/site-packages/client.pth"
printf '#!/.stallwatch/runtime/bin/python -I\nfrom stallwatch.cli.main import main\nmain()\n' >"$runtime/bin/stallwatch"

rm -rf "$runtime"/{compiler_compat,conda-meta,etc,include,man,sbin,share,*-conda-*} \
  "$library"/{config-*,ensurepip,idlelib,lib2to3,pydoc_data,sqlite3,test,tkinter,turtledemo,venv} \
  "$library"/lib-dynload/{_crypt,_curses,_sqlite3,_test,_tkinter,nis,readline,xx}*.so \
  "$programs"/client/{bin,kubernetes/aio,aiohttp*}
find "$runtime/bin" -mindepth 1 ! -name python ! -name "python$version" ! -name py-spy ! -name stallwatch -delete
# Of the shared libraries, only those that Python's own modules load stay.
kept=$(ldd "$python" "$library"/lib-dynload/*.so | awk '$2 == "=>" {print $3}' | xargs realpath -eq | sort -u)
kept+=$'\n'$(realpath "$runtime/lib/libgcc_s.so.1")  # wheels count on the system's, which a small image may lack
for file in "$runtime"/lib/*; do
  [ "$file" = "$library" ] || grep -qxF "$(realpath -m "$file")" <<<"$kept" || rm -rf "$file"
done
cp "$python" "$python.small" && strip "$python.small" && mv "$python.small" "$runtime/bin/python$version"
find "$runtime/lib" -type f -name '*.so*' ! -path '*/site-packages/*' -exec strip --strip-unneeded {} +
strip "$runtime/bin/py-spy"
find "$programs" -name __pycache__ -prune -exec rm -r {} +
# By hash, since a copy changes the times. Not the client's models or the lexers, which are never loaded.
compile=("$python" -I -B -m compileall -q --invalidation-mode unchecked-hash)
"${compile[@]}" -x '(client/models|client/api|pygments/lexers)/[^_]' "$library/site-packages" "$programs/client"
"${compile[@]}" -b -x /site-packages/ "$library"
find "$library" -name site-packages -prune -o -name '*.py' -exec rm {} +

gcc -static -Os -s -o "$programs/launch" "$here/launch.c"
install "$here/install" "$here/keep-sidecar" "$programs"
install -D /dev/stdin "$root/usr/local/bin/stallwatch" <<<'#!/bin/sh
exec /opt/stallwatch/runtime/bin/python -I -m stallwatch "$@"'
chmod -R a+rX "$root/opt" "$root/usr"
