package doctor

import (
	"os"
	"strconv"
	"strings"

	"github.com/lnetgo/lnetgo/wire"
)

// kernelLNet is what files tell of this host's kernel LNet.
type kernelLNet struct {
	loaded bool
	accept string // secure, all or none
	port   int
	nids   []wire.NID // only root can read them
}

func readKernelLNet() (k kernelLNet) {
	read := func(path string) string {
		text, _ := os.ReadFile(path)
		return strings.TrimSpace(string(text))
	}
	k.accept = read("/sys/module/lnet/parameters/accept")
	k.port, _ = strconv.Atoi(read("/sys/module/lnet/parameters/accept_port"))
	k.loaded = k.port != 0
	for line := range strings.Lines(read("/sys/kernel/debug/lnet/nis")) { // one for each NID and CPU partition
		first, _, _ := strings.Cut(line, " ")
		nid, err := wire.ParseNID(first)
		if err == nil && nid != wire.LoopbackNID() && (k.nids == nil || k.nids[len(k.nids)-1] != nid) {
			k.nids = append(k.nids, nid)
		}
	}
	return k
}

func joinNIDs(nids []wire.NID) string {
	const most = 8
	var texts []string
	for i, nid := range nids {
		if i == most {
			return strings.Join(texts, ", ") + " and " + strconv.Itoa(len(nids)-most) + " more"
		}
		texts = append(texts, nid.String())
	}
	return strings.Join(texts, ", ")
}
