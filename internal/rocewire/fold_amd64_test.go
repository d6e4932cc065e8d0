package rocewire

import "testing"

func TestSumOnOlderProcessors(t *testing.T) {
	defer func(a, b, c bool) { canFold512, canFold, canMultiply = a, b, c }(canFold512, canFold, canMultiply)
	if !canFold512 {
		t.Log("this processor cannot run the AVX-512 code, which goes untested")
	}
	canFold512 = false
	t.Run("without AVX-512", TestSumAgreesWithPackageCRC32)
	canFold = false
	t.Run("without VPCLMULQDQ", TestSumAgreesWithPackageCRC32)
	canMultiply = false
	t.Run("without PCLMULQDQ", TestSumAgreesWithPackageCRC32)
}
