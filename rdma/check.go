package rdma

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/selfcheck"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A CheckResult is the outcome of [Check] on one port, with what a bug report needs.
type CheckResult struct {
	Verbs  Verbs // never Auto
	Device Device
	Port   int
	Addr   netip.Addr // the address that was used
	Kernel string     // its release and architecture
	// Steps ends with the first one that failed, if any did.
	Steps []CheckStep
}

// A CheckStep is one part of a check.
type CheckStep struct {
	Name string
	Took time.Duration
	// Err is nil if the step passed. For a failed request it has the adapter's syndrome.
	Err error
}

// Err returns the failure, with the name of its step, or nil.
func (r CheckResult) Err() error {
	for _, s := range r.Steps {
		if s.Err != nil {
			return fmt.Errorf("%s port %d: %s: %w", r.Device.Name, r.Port, s.Name, s.Err)
		}
	}
	return nil
}

// Check tests the named device, or with "" every usable one, against itself. On
// each active port that has an IPv4 address it connects two queue pairs, and
// verifies sends and RDMA writes across ring wraps, polled and event-driven, and
// that a revoked key is refused. It needs no privilege and no second host, uses
// no NID, and pins about 5 MiB.
//
// A port that fails is reported in its result. The error says why there was
// nothing to check. A step that hangs fails when ctx ends.
func Check(ctx context.Context, device string) ([]CheckResult, error) {
	return Kernel.Check(ctx, device)
}

// Check is the function [Check] for these verbs. With UDP and XDP the devices are
// those of [SoftwareDevices], and their packets stay within the host's kernel. Auto
// is UDP if device names one of those, and otherwise Kernel, so that a host which
// has lost its adapter does not pass.
func (v Verbs) Check(ctx context.Context, device string) ([]CheckResult, error) {
	if v == Auto {
		software, _ := SoftwareDevices()
		if v = Kernel; slices.ContainsFunc(software, func(d Device) bool { return d.Name == device }) {
			v = UDP
		}
	}
	results, err := v.portsToCheck(device)
	if err != nil {
		return nil, err
	}
	stack, err := v.open(0)
	if err != nil {
		return nil, err
	}
	for i := range results {
		results[i].Verbs, results[i].Kernel = v, kernelRelease()
		if err := results[i].checkAddress(stack); err != nil {
			results[i].Steps = []CheckStep{{Name: "find the device by its address", Err: hostError(lnd.StageOpen, err)}}
			continue
		}
		for _, step := range selfcheck.Run(ctx, stack, results[i].Addr) {
			if fault, ok := errors.AsType[*verbs.HostError](step.Err); ok {
				step.Err = hostError(lnd.StageOpen, fault)
			}
			results[i].Steps = append(results[i].Steps, CheckStep(step))
		}
	}
	return results, stack.Close()
}

// checkAddress asks the connection manager where r.Addr leads, so that a result is
// never that of another adapter. A device that cannot be opened fails the first step.
func (r CheckResult) checkAddress(stack verbs.Stack) error {
	device, port, err := stack.Device(r.Addr)
	if err == nil && (device.Info().Name != r.Device.Name || port != r.Port) {
		return &verbs.HostError{Kind: verbs.ErrNoDevice, Detail: fmt.Sprintf("%s leads to %s port %d", r.Addr, device.Info().Name, port),
			Cure: "give this port an address of its own, or make it the bond's active one"}
	}
	return nil
}

func (v Verbs) portsToCheck(name string) ([]CheckResult, error) {
	if v.InSoftware() {
		return v.softwarePortsToCheck(name)
	}
	devices, err := Devices()
	if err != nil {
		return nil, err
	}
	return portsToCheck(devices, name)
}

func portsToCheck(devices []Device, name string) (ports []CheckResult, err error) {
	var names []string
	for _, d := range devices {
		if names = append(names, d.Name); name != "" && d.Name != name {
			continue
		}
		if d.Unsupported != nil {
			err = d.Unsupported
			continue
		}
		err = &verbs.HostError{Kind: verbs.ErrNoDevice, Detail: d.Name + " has no active port with an IPv4 address",
			Cure: "bring the link up and give its network interface an address"}
		for _, p := range d.Ports {
			if p.Active() && len(p.Addrs) > 0 {
				ports = append(ports, CheckResult{Device: d, Port: p.Number, Addr: p.Addrs[0]})
			}
		}
	}
	switch {
	case len(ports) > 0:
		return ports, nil
	case err != nil:
		return nil, err
	case len(names) == 0:
		return nil, verbs.NoDevices()
	}
	return nil, &verbs.HostError{Kind: verbs.ErrNoDevice, Detail: fmt.Sprintf("none is named %q", name),
		Cure: "this host has " + strings.Join(names, ", ")}
}
