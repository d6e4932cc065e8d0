package interop

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

// client .2 -- tcp -- .1 lnet serve --forward, which loses one reply .1 -- tcp1 -- .2 server
func TestKernelResendsAfterADroppedReply(t *testing.T) {
	modern.Need(t)
	const mgs, nearSide, farSide = "10.0.1.2@tcp1", "10.0.0.1@tcp", "10.0.1.1@tcp1"
	lab := nstest.New(t)
	router, client, server := lab.Host(t, "router"), bootKernel(t, lab, "client", modern, nil), bootKernel(t, lab, "server", modern, nil)
	for subnet, k := range []*vmtest.Kernel{client, server} {
		sw := lab.Switch(t)
		router.Plug(t, sw, fmt.Sprintf("10.0.%d.1/24", subnet))
		k.Plug(t, sw, fmt.Sprintf("10.0.%d.2/24", subnet))
	}
	cmdtest.As(router.Launcher, nearSide, farSide).Listen(t, "serve", "--forward")
	server.AddNet(t, "tcp1", "eth0")
	server.Lnetctl(t, "route add --net tcp --gateway "+farSide)
	server.ServeFileSystem(t, "test", mgs)
	client.AddNet(t, "tcp", "eth0")
	client.Lnetctl(t, "route add --net tcp1 --gateway "+nearSide)
	awaitRoute(t, client, mgs)
	dir := client.Mount(t, "test", mgs)

	fault := testenv.Build(t, "./cmd/lnet") + " fault drop "
	router.Sh(t, fault+"add -s "+mgs+" -d '*' --opcode OST_WRITE --rate 1 --count 1")
	client.Sh(t, fmt.Sprintf(`head -c 64K /dev/urandom >/run/data
dd if=/run/data of=%[1]s/data bs=64K oflag=direct
dd if=%[1]s/data bs=64K iflag=direct | cmp - /run/data`, dir))

	// The server has answered the one write twice.
	rules := router.Sh(t, fault+"show")
	if t.Log(rules); !strings.Contains(rules, "ds_dropped: 1\n") || !strings.Contains(rules, "fs_count: 2\n") {
		t.Error("the rule should have met two replies, and dropped one")
	}
	if line := regexp.MustCompile(`.*timed out for slow reply.* o4->.*`).FindString(client.KernelLog(t)); line == "" {
		t.Errorf("the client did not miss the reply:\n%s", client.KernelLog(t))
	} else {
		t.Log(line)
	}
	client.Sh(t, "umount "+dir)
	client.CheckUnharmed(t)
	server.CheckUnharmed(t)
}
