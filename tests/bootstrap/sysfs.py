"""InfiniBand as the kernel shows it in /sys/class, for machines that have none."""

# Runs the rest of its arguments with the directory in the first as /sys/class. Interfaces stay the host's.
_MOUNT = (
    'view=$(mktemp -d); cp -r "$1"/. "$view"; mkdir "$view/net"; '
    'for each in /sys/class/net/*; do ln -s "$(realpath "$each")" "$view/net"; done; '
    'mount --bind "$view" /sys/class; shift; exec "$@"'
)


def write_port(root, device="mlx5_0", interface="ib0", **changes):
    files = {
        "state": "4: ACTIVE",
        "rate": "100 Gb/sec (4X EDR)",
        "link_layer": "InfiniBand",
        "counters/symbol_error": "0",
        "counters/link_downed": "N/A (no PMA)",
    }
    (root / "infiniband" / device / "device/net" / interface).mkdir(parents=True)
    for name, text in (files | changes).items():
        path = root / "infiniband" / device / "ports/1" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")


def shown_from(root):
    return ["unshare", "--mount", "sh", "-ec", _MOUNT, "sh", root]
