#!/busybox sh
# A guest's first process: assembles a root from the host's folders. If a step
# fails, the kernel panics and QEMU exits.
set -e
/busybox mkdir -p /bin /proc /guest /layers
/busybox mount -t proc proc /proc
/busybox --install -s /bin
for module in /modules/*; do
	insmod "$module"
done

mount -t tmpfs -o mode=755 root /guest
mount -t tmpfs layers /layers
cd /guest
mkdir -p dev proc sys run root var
mkdir -m 1777 tmp var/tmp
ln -s usr/bin usr/sbin usr/lib usr/lib64 .
ln -s /run var/run

number=0
while read -r target; do
	layer=/layers/$number
	mkdir -p "$layer/host" "$layer/changes" "$layer/work" "./$target"
	mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=262144 "share$number" "$layer/host"
	mount -t overlay -o "lowerdir=$layer/host,upperdir=$layer/changes,workdir=$layer/work" overlay "./$target"
	number=$((number + 1))
done </shares

mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tracefs tracefs sys/kernel/tracing
mount -t bpf bpf sys/fs/bpf
mount -t devtmpfs devtmpfs dev
mkdir -m 1777 dev/shm
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
cp /serve.sh run/
exec switch_root . /bin/bash /run/serve.sh
