package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/examples/clientnode"
	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A fileSystem connects to its targets as they are needed.
type fileSystem struct {
	node    *transport.Node
	name    string
	timeout time.Duration
	targets map[string][]wire.NID // by name, such as OST0001
	clients map[string]*ptlrpc.Client
}

// open asks the first MGS that answers for the targets.
func open(ctx context.Context, network *clientnode.Options, source ptlrpc.MountSource, timeout time.Duration) (*fileSystem, error) {
	var failures error
	for _, nid := range slices.Concat(source.Nodes...) {
		node, err := network.Open(ctx, nid)
		if err != nil {
			failures = errors.Join(failures, err)
			continue
		}
		bounded, cancel := context.WithTimeout(ctx, timeout)
		report := ptlrpc.QueryMGS(bounded, node, ptlrpc.MountSource{Nodes: [][]wire.NID{{nid}}, FileSystem: source.FileSystem})[0]
		if cancel(); report.Err == nil {
			return &fileSystem{node, source.FileSystem, timeout, locate(&report), map[string]*ptlrpc.Client{}}, nil
		}
		node.Close()
		if failures = errors.Join(failures, report.Err); report.NID.IsValid() || ctx.Err() != nil {
			break
		}
	}
	return nil, failures
}

// locate lists each target's NIDs: where it has registered, and then its other failover
// nodes. After the MGS has restarted, a running target may be only in the configuration.
func locate(report *ptlrpc.MGSReport) map[string][]wire.NID {
	targets := map[string][]wire.NID{}
	for _, t := range report.Targets {
		targets[t.Name()] = t.NIDs
	}
	for _, t := range report.Configured {
		for _, nid := range slices.Concat(t.Nodes...) {
			if known := targets[t.Name()]; !t.Inactive && !slices.Contains(known, nid) {
				targets[t.Name()] = append(known, nid)
			}
		}
	}
	return targets
}

func (fs *fileSystem) client(ctx context.Context, kind uint8, index uint32) (*ptlrpc.Client, error) {
	target := ptlrpc.Target{Type: kind, Index: index}.Name()
	name, nids := fs.name+"-"+target, fs.targets[target]
	if client := fs.clients[name]; client != nil {
		return client, nil
	}
	if len(nids) == 0 {
		return nil, fmt.Errorf("%s is deactivated, or unknown to the MGS", name)
	}
	service := ptlrpc.OST
	if kind == ptlrpc.TypeMDT {
		service = ptlrpc.MDT
	}
	service.Flags |= ptlrpc.ConnectReadOnly
	dialer := ptlrpc.Dialer{Timeout: fs.timeout, RecoveryTimeout: 2 * fs.timeout, JobID: "fsread"}
	client, err := dialer.Connect(ctx, fs.node, [][]wire.NID{nids}, service, name+"_UUID")
	if err == nil {
		fs.clients[name] = client
	}
	return client, err
}

// close disconnects from all targets at once, so that a dead one delays no other.
func (fs *fileSystem) close(ctx context.Context) (err error) {
	results := make(chan error)
	for _, client := range fs.clients {
		go func() { results <- client.Disconnect(ctx) }()
	}
	for range fs.clients {
		err = errors.Join(err, <-results)
	}
	return errors.Join(err, fs.node.Close())
}
