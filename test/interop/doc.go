// Package interop holds the tests of the lnet command against kernel LNet, which
// runs in guests. They skip unless LNETGO_LUSTRE names a directory of Lustre
// releases; CONTRIBUTING.md describes it, and docs/interop.md the results.
package interop
