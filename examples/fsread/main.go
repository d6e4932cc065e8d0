// Fsread reads a Lustre file system with no kernel module.
//
//	fsread [--from NID] [--gateway NID] MOUNT-SOURCE ls|stat|cat PATH
//
// MOUNT-SOURCE is as for mount, such as mds01@tcp:10.0.0.2@tcp:/scratch. Fsread
// changes nothing and takes no lock: the servers lock for the length of each RPC.
// It reads plain striped files on the first MDT, and refuses the rest by name. It
// needs the same privilege and addresses as mgsping.
package main

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unicode/utf8"

	"github.com/lnetgo/lnetgo/examples/clientnode"
	"github.com/lnetgo/lnetgo/ptlrpc"
)

var commands = map[string]func(context.Context, *fileSystem, *inode, io.Writer) error{"ls": ls, "stat": stat, "cat": cat}

func main() {
	// With SIGPIPE caught, "fsread ... | head" still disconnects.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	status := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	os.Exit(status)
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) (status int) {
	var network clientnode.Options
	flags := flag.NewFlagSet("fsread [flags] MOUNT-SOURCE ls|stat|cat PATH", flag.ContinueOnError)
	flags.SetOutput(stderr)
	network.AddFlags(flags)
	timeout := flags.Duration("timeout", 30*time.Second, "how long to give a server, unless it asks for more")
	if err := flags.Parse(args); errors.Is(err, flag.ErrHelp) {
		return 0
	} else if err != nil {
		return 2
	}
	var source ptlrpc.MountSource
	var err error
	command := commands[flags.Arg(1)]
	switch {
	case flags.NArg() != 3 || command == nil:
		err = errors.New("usage: " + flags.Name())
	case *timeout <= 0:
		err = errors.New("the timeout must be above zero")
	default:
		source, err = parseSource(ctx, flags.Arg(0))
	}
	if err != nil {
		fmt.Fprintln(stderr, "fsread:", err)
		return 2
	}
	fs, err := open(ctx, &network, source, *timeout)
	if err == nil {
		out := bufio.NewWriter(stdout)
		var file *inode
		if file, err = fs.lookup(ctx, source.Directory, flags.Arg(2)); err == nil {
			err = command(ctx, fs, file, out)
		}
		if err = errors.Join(err, out.Flush()); err != nil {
			err = fmt.Errorf("%s: %w", printable(flags.Arg(2)), err)
		}
		err = errors.Join(err, fs.close(ctx))
	}
	if err == nil {
		return 0
	} else if !errors.Is(err, syscall.EPIPE) {
		fmt.Fprintln(stderr, "fsread:", err)
	}
	return 1
}

func parseSource(ctx context.Context, text string) (source ptlrpc.MountSource, err error) {
	if text, err = clientnode.Resolve(ctx, text); err != nil {
		return source, err
	}
	if source, err = ptlrpc.ParseMountSource(text); err == nil && source.FileSystem == "" {
		err = errors.New("the mount source names no file system, as 10.0.0.1@tcp:/scratch does")
	}
	return source, err
}

// printable quotes a name that would not be one plain line.
func printable(name string) string {
	if !utf8.ValidString(name) || strings.HasPrefix(name, `"`) || strings.ContainsFunc(name, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return strconv.Quote(name)
	}
	return name
}

func ls(ctx context.Context, fs *fileSystem, dir *inode, out io.Writer) error {
	if dir.kind() != directory {
		_, err := fmt.Fprintln(out, printable(dir.name))
		return err
	}
	names, err := fs.list(ctx, dir)
	slices.Sort(names)
	for _, name := range names {
		fmt.Fprintln(out, printable(name))
	}
	return err
}

func stat(ctx context.Context, fs *fileSystem, file *inode, out io.Writer) error {
	size, modified, stripes := file.Size, file.ModifyTime, ""
	if file.kind() == regular {
		c, err := fs.contentOf(ctx, file)
		if err != nil {
			return err
		}
		size, modified = c.size, c.modified
		stripes = fmt.Sprintf("stripe_count: %d\nstripe_size: %d\n", len(c.stripes), c.stripeSize)
	} else if err := file.checkPlain(); err != nil {
		return err
	}
	_, err := fmt.Fprintf(out, "type: %s\nsize: %d\nmode: %04o\nlinks: %d\nuid: %d\ngid: %d\nmodified: %s\nfid: %v\n%s",
		file.kind(), size, file.Mode&0o7777, file.Links, file.UID, file.GID, time.Unix(modified, 0).UTC().Format(time.RFC3339), file.FID, stripes)
	return err
}

func cat(ctx context.Context, fs *fileSystem, file *inode, out io.Writer) error {
	if file.kind() != regular {
		return fmt.Errorf("it is a %s, not a regular file", file.kind())
	}
	c, err := fs.contentOf(ctx, file)
	if err != nil {
		return err
	}
	return c.copyTo(ctx, out)
}
