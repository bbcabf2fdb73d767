// An fp6 page as release 0.1 wrote it: 16 tokens, one head, d = 64, no calibration. Every later
// release must read it. With i = 64 t + c, token t and channel c were given
// k = sin(i^2) (t + 1) and v = cos(i^2) / (t + 1).
#pragma once

#include <string_view>

namespace thrud_test {

inline constexpr std::string_view kGoldenFp6Hex =
    "ed558dad33a865f6bb9991b3f0f9983adc518df98499c3ea87f5c89827d2174c"
    "a09862b0a26094f17791c93699a3c07a82a1d174d3844a8da69d93c4854a97d0"
    "d7d052c2699a071af4c882cc5932c47043631a37665c336329233b942243c1b1"
    "096b1988c141735341f2309175c4b80c83d0a881955505c920a5190947016921"
    "875b014a8c67b57275170482ddac4a5483eb49d92918c9c54a587a7323691648"
    "3249b349cca7054cad343018a810c2f124620a434bf886b9b04979b1e55bc010"
    "bcd4c689a115c03af6b5d94a3c9689d69ca8e86f7c7865331869dbc37969e75c"
    "d1677989a3c9bada09bc24c14e27f70bf91bba77a1ba7d9bc2a28a4884225213"
    "225482deb36eaeba8a15c0cdd0d541cac9edf9397d40e8fc2b832a426a096b8b"
    "4b475a8878595854269547f7510c67458af5926499e61421630d781bcb65a610"
    "74ac775ca806c4581365d581ad185be429f2c43221f96081c125c344433a9527"
    "b1ac1205c6caf61a18972ce8835149bb203a66c193d020f2a031b868e079d4ac"
    "4265f2265750c38a27dd89d8c7677a2311ca397c13c6d933d236a813fb894821"
    "19b7dd0ac355e1449693dc4bcccda4c8473409fbb329c5043a8282885b925340"
    "971635c58c893840c39870dbb5ea5c883fa2c6ebc2d860a926841c334b458022"
    "5fa54423d74b10acf3faefa3cdcba8a583a2d979a956add9000a474269b65b59"
    "cd1805b9dd352031077debd65b299f4da70153a2466259de68106ed0a5bcc212"
    "94ac73ee7f4fb261be11ecfe8221e10aebd6ddd7fc934deb5f5f5331c343add3"
    "4790009f30b1df93c1e5f556078f5793e9d1d1ec00160ac549c305b8a65fdf90"
    "a11b7d3047cb88d03b73e96a8ed53ce5fb17178d024b3b6afeceaaa4dc3f1514"
    "d1f37ec1673caa1ba051b6b4567a61e979881815e3a4ba6ba7c08afa15db8b2a"
    "c6bc299b73fb50c9cd7ba49849a475e8d5e663e4b7117948aa248fbbc03e8a0c"
    "1642a94b66e4cb57e9b70f634077758c0951ca989ba4e8c2deabc82ba1b2fdbd"
    "581d41c3acbd92b8e1d8bcb72fde3de8efe895b649d75298cdb8c6b5eacddb0d"
    "4f3e093ed73e893d563f363d873f093da03fda3cf03fb63ced3f9c3c1640893c"
    "1440733c2e405a3c2540473c5240363c4940283c50401c3c4840123c8640093c"
    "afb1ecffedef1fffef5cefc9942f98f9fefedfb6f5cc0ffe5fefd2fe8c8e68dc"
    "4ed2afc3f6fff19afd9dc8fe87cffeee9efafdffcfa3dd32eeeffc78ef8cd9df"
    "fd0ecffcbfd6f4fecd87e8d8ef2dfef5ff2fefeffaefbf919f89f1399cfec5fe"
    "dcf7a1e4effecfd9faed0fee5fffd3fcffbec8e5fd8fe4bfaf903fddbdcbdfbe"
    "ffecaccebefdfdcfdfebeddbcefffdad075e88eabdded2bbd53d9f91beef8fff"
    "8d5e518effddff6fe61eeffddec8f9eec2eefff3ffbeff9e2cf89b8a9fa0ebff"
    "7ebfffe1fff715edd8d999c8fefecfb54dff3d9fdbdf89eb80f7efef2ed09fb1"
    "fd1bdf0deafeca7fffbe8cfc7ef9fdfff94a6fefdf8c9d9dffceef8ffe2fbffb"
    "cfe9faed0fed5fffd3fc7d6f4a7eeeafe4bfaf903fddbdcadfbeef8b4c1efff8"
    "fdcfdfebeddbcefffdbdcfbeebfcdbdfc1bbd63d9fa0beef8fffe1c5b8feebfd"
    "ff5fe50deffdeec9faeee8a4f6d7cf3dff9e3df98c999fb1ecffedef2fffef5b"
    "26edd8d899c7fefedfb6f6cc0ffe6fef88ec70f8efef3ed2afc2f5fff28afd9d"
    "ca8fffbe9dfd8efafdffcfa2dd31eeef8c9dffdeef6ffd0ecffcbfc5f5fecd97"
    "1b8fcde964ebff2fefeefbefaf908f9afee1fff646ddece8b0e5effecfd8fbed"
    "fcd4dfbbfeeeffafc9e6fd9ff5cf9f91dfbee8fdc8dfffecacceaefdfddfdfeb"
    "f928e1fcfef9187e99faadeed3abd35efcceee8d8aef9d6e409effddff7fe82e"
    "8c36381c5ab55be446aab9042980cc073536399ccace7fa0774e95dace51e9f8"
    "37c9e79c17b6ef9b824e1ea4770d04d8bd3742941c347564094ee5f78aaa1ed8"
    "f7d69a63e136e19cd301235f9b4deedac5c7d593e63f9c9c33fed5e4d1f1a7a5"
    "e0d9e3fd69c0d19c8136c4e3f3b5735ba82a5f77d839d193ba16e914d5f6781b"
    "fed8fd9220397d6c3436629cf649301bfe45f4adb7399f8339b9dbbc54b6de1f"
    "4300ec90472a7f938bc6069c6d34b4e0f6d89f7238d54b82fac09603db16b01c"
    "37e79d709027096db7285cfc18364e9e0a5b514d44277f52bb06806c3ec9f99c"
    "6e1ad8b204272a7fe4d5a46c6b374c94691b6e4ed50031af122e246d47c6c563";

}  // namespace thrud_test
