package main

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

// A mistyped target in a test must not reach a name server.
func init() {
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.New("tests ask no name server")
	}}
}

func TestBadUsageIsRefusedWithItsCause(t *testing.T) {
	for args, cause := range map[string]string{
		"pnig":                  "Did you mean",
		"ping":                  "give a NID",
		"ping 127.0.0.300@tcp":  "from 0 to 255",
		"ping 127.0.0.1@tpc":    "write tcp or o2ib",
		"ping oss[3-1]@tcp":     "the lower number first",
		"ping --targets absent": "no such file",
		"get 127.0.0.[1-2] --portal 1 --match 1 --length 1": "names 2 nodes",
		"ping 127.*.*.*@tcp":                        "over the limit",
		"ping 0@lo -c -1":                           "whole number",
		"ping 0@lo -c 0 --all-paths":                "never ends",
		"ping 0@lo --timeout 0":                     "above zero",
		"ping 0@lo -i soon":                         "not a duration",
		"ping 0@lo --route tcp1":                    "NET=GATEWAY",
		"ping 0@lo --port 65536":                    "1 to 65535",
		"ping 0@lo --accept some":                   "secure or all",
		"ping 0@lo --networks tcp(":                 "tcp(",
		"ping 0@lo --config absent.conf":            "absent.conf: no such file",
		"serve now":                                 `unexpected argument "now"`,
		"serve --metrics localhost":                 "write a port",
		"serve --nid 127.0.0.1 --watch 127.1.*.*":   "over the limit",
		"send 0@lo absent":                          "no such file",
		"send 0@lo .":                               "pipe it through tar",
		"send 0@lo --portal 40":                     "both --portal and --match",
		"send 0@lo --portal 40 --match 010":         "no leading zero",
		"recv -o absent/out":                        "no such file",
		"recv --json":                               "give -o FILE",
		"get 0@lo --portal 40":                      "required",
		"get 0@lo --portal 1 --match 1 --length 2M": "at most 1 MiB",
		"net":                       "add one of",
		"peer remove":               `unknown command "remove"`,
		"net show --node somewhere": "not a NID, a process id or a path",
		"fault drop add -e bogus":   "unknown status",
	} {
		offlineCase{args: args, status: exitUsage, stderr: cause}.check(t)
	}
}

func TestEveryCommandHasHelpAndTheSharedFlags(t *testing.T) {
	var visit func(*cobra.Command)
	visit = func(cmd *cobra.Command) {
		offlineCase{args: strings.TrimPrefix(cmd.CommandPath(), "lnet") + " --help", stdout: cmd.Long}.check(t)
		for _, sub := range cmd.Commands() {
			visit(sub)
		}
	}
	visit(newRoot())
	for _, name := range []string{"serve", "ping", "send", "recv", "get", "bench"} {
		help := offlineCase{args: name + " --help"}.check(t)
		for flag := range strings.FieldsSeq("nid networks config route port accept timeout repin busy-poll json") {
			if !strings.Contains(help, " --"+flag+" ") {
				t.Errorf("lnet %s has no --%s", name, flag)
			}
		}
	}
}

func TestUsageShowsEachWayToRunACommand(t *testing.T) {
	for name, usage := range map[string]string{
		"bench": "  lnet bench [TARGET...] [flags]\n  lnet bench COMMAND\n",
		"net":   "  lnet net COMMAND\n",
		"serve": "  lnet serve [flags]\n",
	} {
		if help := (offlineCase{args: name + " --help"}).check(t); !strings.Contains(help, "Usage:\n"+usage+"\n") {
			t.Errorf("lnet %s --help lacks\n%sin\n%s", name, usage, help)
		}
	}
}
