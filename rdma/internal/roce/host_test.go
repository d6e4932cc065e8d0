package roce

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// fakeSysfs returns the sysfs of a host with several kinds of interface and device.
func fakeSysfs(t *testing.T) string {
	const zeros, linkLocal = "0000:0000:0000:0000:0000:0000:0000:0000", "fe80:0000:0000:0000:0202:c9ff:fe00:0001"
	sysfs := t.TempDir()
	for file, text := range map[string]string{
		"class/net/eth0/type": "1", "class/net/eth0/ifindex": "2",
		"class/net/eth1/type": "1", "class/net/eth1/ifindex": "3",
		"class/net/eth2/type": "1", "class/net/eth2/ifindex": "4",
		"class/net/lo/type": "772", "class/net/ib0/type": "32", "class/net/wg0/type": "65534",
		"class/infiniband/rxe0/ports/1/gids/3": "0000:0000:0000:0000:0000:ffff:c000:0207",
		// A card with RoCE on, and one with it off.
		"class/infiniband/mlx5_0/ports/1/gids/0": linkLocal, "class/infiniband/mlx5_0/device/net/eth1/ifindex": "3",
		"class/infiniband/mlx5_1/ports/1/gids/0": zeros, "class/infiniband/mlx5_1/device/net/eth2/ifindex": "4",
	} {
		path := filepath.Join(sysfs, file)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text+"\n"), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	return sysfs
}

func TestAddressesOfTheKernelAreRefused(t *testing.T) {
	sysfs := fakeSysfs(t)
	for _, test := range []struct {
		nic, addr string
		kind      error
		says      string
	}{
		{"eth0", "192.0.2.1", nil, ""},
		{"lo", "127.0.0.1", nil, ""},
		{"eth2", "192.0.2.1", nil, ""},
		{"eth0", "192.0.2.7", verbs.ErrAddrInUse, "rxe0"},
		{"eth1", "192.0.2.1", verbs.ErrAddrInUse, "mlx5_0"},
		{"ib0", "192.0.2.1", verbs.ErrNoDevice, "InfiniBand"},
		{"wg0", "192.0.2.1", verbs.ErrNoDevice, "not an Ethernet"},
		{"eth9", "192.0.2.1", verbs.ErrNoDevice, "sysfs"},
	} {
		err := checkInterface(sysfs, test.nic, netip.MustParseAddr(test.addr))
		if !errors.Is(err, test.kind) || err != nil && (!strings.Contains(err.Error(), test.says) || err.(*verbs.HostError).Cure == "") {
			t.Errorf("%s on %s: %v", test.addr, test.nic, err)
		}
	}
}
