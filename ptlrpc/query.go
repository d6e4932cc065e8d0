package ptlrpc

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// MountSource is what a client mounts.
type MountSource struct {
	// Nodes are the failover nodes of the MGS, each with its NIDs.
	Nodes [][]wire.NID
	// FileSystem may be empty. Directory is the subdirectory that follows it, if any.
	FileSystem, Directory string
}

// ParseMountSource reads a source such as 10.0.0.1@tcp,10.1.0.1@o2ib:10.0.0.2@tcp:/scratch.
// The file system may be left out.
func ParseMountSource(text string) (MountSource, error) {
	nodes, err := wire.ParseMountNIDs(text)
	if err != nil {
		return MountSource{}, err
	}
	source := MountSource{Nodes: nodes}
	if _, path, ok := strings.Cut(text, ":/"); ok {
		source.FileSystem, source.Directory, _ = strings.Cut(strings.Trim(path, "/"), "/")
		err = CheckFileSystemName(source.FileSystem)
	}
	return source, err
}

// MGSReport is what one failover node said.
type MGSReport struct {
	// NIDs are the node's, as given. NID is the one at which an MGS answered, and is
	// zero if none did.
	NIDs []wire.NID
	NID  wire.NID

	Version   Version
	RoundTrip time.Duration // of a ping RPC
	// Targets are those that have registered since the MGS started.
	Targets []Target
	// Configured are all those that a mount would connect to.
	Configured []ConfiguredTarget
	// Err matches rpcwire.ENODEV if the node runs Lustre but no MGS, and
	// ErrNoFileSystem if its MGS does not know the name. A node with no Lustre
	// service does not answer at all.
	Err error
}

// QueryMGS asks every failover node of source, at the same time, for its version
// and for the targets of the file system, if one is named. It connects to no other
// target and creates nothing on the MGS. It always disconnects, which can take 5 s
// after ctx has ended.
func QueryMGS(ctx context.Context, node *transport.Node, source MountSource) []MGSReport {
	reports := make([]MGSReport, len(source.Nodes))
	var queries sync.WaitGroup
	for i, nids := range source.Nodes {
		r := &reports[i]
		r.NIDs = nids
		queries.Go(func() { r.Err = r.query(ctx, node, source.FileSystem) })
	}
	queries.Wait()
	return reports
}

func (r *MGSReport) query(ctx context.Context, node *transport.Node, fsname string) (err error) {
	if fsname != "" {
		if err := CheckFileSystemName(fsname); err != nil {
			return err
		}
	}
	mgs, err := Dialer{NoResend: true}.Connect(ctx, node, [][]wire.NID{r.NIDs}, MGS, mgsTarget)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, mgs.Disconnect(ctx)) }()
	r.NID, r.Version = mgs.NID(), mgs.Server().Version
	start := time.Now()
	if err := mgs.Ping(ctx); err != nil {
		return err
	}
	if r.RoundTrip = time.Since(start); fsname == "" {
		return nil
	}
	opened, err := mgs.openClientLog(ctx, fsname)
	if err != nil {
		return err
	}
	if r.Targets, err = mgs.readTargets(ctx, fsname); err == nil {
		r.Configured, err = mgs.readClientLog(ctx, fsname, opened)
	}
	return err
}
